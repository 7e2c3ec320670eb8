"""A user's program, which runs unchanged on each release and on today's code."""

import contextlib
import hashlib
import io
import runpy
import sys

import msgspec
from surface import Surface

from p2p import inquire
from tiering import Model, Tier, parse_params

MODEL = Model("a model", block_bytes=64 << 10, block_tokens=4, fields={"dtype": "float16"})


def block_of(key):
    return hashlib.shake_128(key).digest(MODEL.block_bytes)


class Program(Surface):
    """Its nodes have the default settings."""

    def __init__(self):
        self._tier = self._cache = None

    def start(self):
        self.stop()
        self._tier = Tier(MODEL, "16MiB")
        return self._tier.address

    def stop(self):
        if self._tier:
            self._tier.close()

    def put(self, tokens):
        keys = MODEL.keys(tokens, "a tenant")
        self._tier.put(keys, map(block_of, keys))
        return [key.hex() for key in keys]

    def pull(self, tokens, peer):
        keys = MODEL.keys(tokens, "a tenant")
        return self._finish(self._tier.load(keys, peer=peer), keys)

    def lookup(self, tokens, peer):
        found = self._tier.lookup(MODEL.keys(tokens, "a tenant"), peer).result()
        return {"reason": found.reason, "hits": found.hits}

    def offer(self, tokens):
        keys = MODEL.keys(tokens, "a tenant")
        with self._tier.offer() as offer:
            offer.add(keys, map(block_of, keys))
        return parse_params({"do_remote_decode": True}).reply(offer.remote)

    def claim(self, tokens, reply):
        keys = MODEL.keys(tokens, "a tenant")
        (remote,) = parse_params(reply).producers
        return self._finish(self._tier.claim(remote, keys), keys)

    def status(self):
        return msgspec.to_builtins(self._tier.status())

    def inquire(self, peer):
        info = inquire(peer)
        is_same = Model.from_layout(info.layout) == MODEL
        return {"same_model": is_same, "status": msgspec.to_builtins(info.status)}

    def command(self, *arguments):
        """The exit status and output of `python -m kvpeer`, without the wait for its imports."""
        sys.argv[1:] = arguments
        with contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                runpy.run_module("kvpeer", run_name="__main__")
            except SystemExit as exit:
                return exit.code or 0, output.getvalue()
        return 0, output.getvalue()

    def start_prompt_cache(self, folder):
        from transformers import AutoModelForCausalLM

        from tiering.transformers import PromptCache

        self.stop()
        self._cache = PromptCache(AutoModelForCausalLM.from_pretrained(folder))
        self._tier = self._cache.tier
        return self._tier.address

    def save(self, tokens):
        past = self._cache.prefill(tokens)
        return _digest(past, self._cache.save(tokens, past, salt="a tenant"))

    def restore(self, tokens, peer):
        restored = self._cache.restore(tokens, peer, salt="a tenant")
        kv = _digest(restored.past_key_values, restored.tokens)
        return {"reason": restored.result.reason, "tokens": restored.tokens, "kv": kv}

    def _finish(self, load, keys):
        with load:
            result = load.result()
            with self._tier.get(keys[: result.usable]) as blocks:
                right = sum(bytes(block) == block_of(keys[i]) for i, block in enumerate(blocks))
        return {"reason": result.reason, "usable": result.usable, "right": right}


def _digest(past, tokens):
    tensors = [t for layer in past.layers for t in (layer.keys, layer.values) if tokens]
    return hashlib.sha256(repr([t[:, :, :tokens].tolist() for t in tensors]).encode()).hexdigest()
