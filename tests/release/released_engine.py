"""A release's own test engine, on the same model as today's: a model's path is part of its name."""

from tests.vllm import engine


def start(model, tier):
    engine.MODEL = model
    return engine.Engine(tier)
