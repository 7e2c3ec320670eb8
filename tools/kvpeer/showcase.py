"""The demo's two processes. This one is the consumer, and its child is the producer."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvpeer.console import BadInput, Failure, note, starting_node
from kvpeer.files.textfile import read_prompt
from kvpeer.flags import GivenSettings
from kvpeer.models import BUILTIN, check_length, load_model, tokenize
from tiering import Remote

if TYPE_CHECKING:
    from tiering.transformers import PromptCache, Restored

NEW_TOKENS = 16
BLOCK_TOKENS = 16
# In 16 bits, the shape of a batch changes the rounding enough to flip a close greedy choice.
DTYPE = "float32"
# Room for the two recurrent states that a prefill may save. Unused slots take no memory.
STATE_BYTES = 512 << 20


@dataclass(frozen=True)
class Run:
    name: str
    first_token_s: float
    tokens: list[int]
    loaded: int = 0
    reason: str = "-"
    detail: str = ""


def compare(
    model_name: str, prompt_file: Path | None, handoff: bool, settings: GivenSettings
) -> list[Run]:
    """The recomputed run, the run with a healthy producer, and perhaps one with it frozen."""
    text = (
        read_prompt(prompt_file) if prompt_file else _logbook(30 if model_name == BUILTIN else 90)
    )
    note(f"loading {model_name}")
    prompt = tokenize(model_name, text)
    if len(prompt) < BLOCK_TOKENS:
        raise BadInput(f"{prompt_file}: its {len(prompt)} tokens do not fill one block")
    model = load_model(model_name, DTYPE)
    check_length(model, prompt_file or "the built-in prompt", len(prompt) + NEW_TOKENS)

    with _open_cache(model, prompt, settings) as cache:
        note(f"recomputing a prompt of {len(prompt)} tokens")
        runs = [_generate("recompute", model, prompt)]
        note("prefilling it in a second process")
        with _producer(model_name, prompt, handoff, settings) as (pid, source):
            if isinstance(source, Remote):
                runs.append(
                    _generate("hand-off", model, prompt, lambda: cache.claim(prompt, source))
                )
                return runs

            def restore() -> "Restored":
                return cache.restore(prompt, source)

            runs.append(_generate("load from peer", model, prompt, restore))
            note("freezing that process, and loading again")
            cache.tier.clear()
            os.kill(pid, signal.SIGSTOP)
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            runs.append(_generate("peer frozen", model, prompt, restore))
    return runs


def _generate(
    name: str, model: Any, prompt: list[int], restore: "Callable[[], Restored] | None" = None
) -> Run:
    import torch
    from transformers import DynamicCache

    from tiering.transformers import cache_argument

    started_at = time.perf_counter()
    restored = restore() if restore else None
    cache = restored.past_key_values if restored else DynamicCache(config=model.config)
    past = cache_argument(model, cache)
    pending = prompt[restored.tokens :] if restored else prompt
    tokens: list[int] = []
    with torch.no_grad():
        while len(tokens) < NEW_TOKENS:
            input_ids = torch.tensor([pending], device=model.device)
            output = model(input_ids, use_cache=True, logits_to_keep=1, **past)
            pending = [int(output.logits[0, -1].argmax())]
            if not tokens:
                first_token_s = time.perf_counter() - started_at
            tokens += pending
    if restored is None:
        return Run(name, first_token_s, tokens)
    result = restored.result
    return Run(name, first_token_s, tokens, restored.tokens, result.reason, result.detail)


def _open_cache(model: Any, prompt: list[int], settings: GivenSettings) -> "PromptCache":
    from tiering.transformers import PromptCache

    # Room for the prompt even if every attention head has keys and values of its own.
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 0)
    width = max(config.hidden_size, heads * (getattr(config, "head_dim", None) or 0))
    capacity = len(prompt) * config.num_hidden_layers * 2 * width * model.dtype.itemsize
    capacity += STATE_BYTES
    with starting_node():
        return PromptCache(model, capacity, block_tokens=BLOCK_TOKENS, **settings)


@contextmanager
def _producer(
    model_name: str, prompt: list[int], handoff: bool, settings: GivenSettings
) -> Iterator[tuple[int, str | Remote]]:
    """Start the producer, and give its process id and where its KV waits."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    # The addresses that the user gave are the consumer's.
    settings = {name: settings[name] for name in settings.keys() - {"listen", "advertise"}}
    process = context.Process(target=_produce, args=(theirs, model_name, prompt, handoff, settings))
    process.start()
    theirs.close()
    assert process.pid is not None
    try:
        try:
            answer = ours.recv()
        except EOFError:
            raise Failure("the second process ended before it had prefilled the prompt") from None
        if isinstance(answer, Failure):
            raise answer
        yield process.pid, answer
    finally:
        process.kill()  # The one signal that ends it whether it is frozen, busy or idle.
        process.join()
        ours.close()


def _produce(
    parent: Connection, model_name: str, prompt: list[int], handoff: bool, settings: GivenSettings
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which ends this one.
    try:
        with _open_cache(load_model(model_name, DTYPE), prompt, settings) as cache:
            past = cache.prefill(prompt)
            cache.save(prompt, past)
            with suppress(EOFError, BrokenPipeError):
                parent.send(cache.offer(prompt, past) if handoff else cache.tier.address)
                parent.recv()  # Ends when the parent does.
    except Failure as failure:
        parent.send(failure)


def _logbook(num_days: int) -> str:
    winds = ("north", "east", "south", "west")
    cargoes = ("timber", "salt", "wool", "copper", "barley", "glass", "tea")
    days = (
        f"Day {day}: the wind blew from the {winds[day % 4]}, and {day * 7 % 11 + 2} ships "
        f"came in with {cargoes[day % 7]}.\n"
        for day in range(1, num_days + 1)
    )
    return f"The harbour master's log.\n\n{''.join(days)}\nIn short, the log shows that"
