"""The demo. This process is the consumer, and a child is the producer."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from kvpeer.child import Child
from kvpeer.console import BadInput, note, starting_node
from kvpeer.files.promptfile import Request, read_prompt
from kvpeer.flags import GivenSettings
from kvpeer.models import BUILTIN, check_prompt, load_model, tokenize
from p2p import Settings
from tiering import Remote
from tiering.host.server import HostServer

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
    model, prompt = _load(model_name, prompt_file)
    with _open_cache(model, _capacity(model, prompt), settings) as cache:
        runs = [_recompute(model, prompt)]
        # The addresses that the user gave are the consumer's.
        theirs = {name: settings[name] for name in settings.keys() - {"listen", "advertise"}}
        with _producer(model_name, prompt, _capacity(model, prompt), theirs) as producer:
            if handoff:
                claim = partial(cache.claim, prompt, producer.call("offer"))
                return [*runs, _generate("hand-off", model, prompt, claim)]
            restore = partial(cache.restore, prompt, producer.call("address"))
            runs.append(_generate("load from peer", model, prompt, restore))
            note("freezing that process, and loading again")
            cache.tier.clear()
            producer.freeze()
            return [*runs, _generate("peer frozen", model, prompt, restore)]


def compare_restart(
    model_name: str, prompt_file: Path | None, settings: GivenSettings
) -> list[Run]:
    """The recomputed run, and that of an engine whose predecessor was killed."""
    model, prompt = _load(model_name, prompt_file)
    with TemporaryDirectory() as folder:
        attached = {"attach": Path(folder, "node")}
        with starting_node():
            node = HostServer(
                attached["attach"], _capacity(model, prompt), Settings.parse(settings)
            )
        with node:
            node.start()
            runs = [_recompute(model, prompt)]
            with _producer(model_name, prompt, None, attached):
                note("killing that process, and attaching its successor to the same node")
            with _open_cache(model, None, attached) as cache:
                restore = partial(cache.restore, prompt)
                return [*runs, _generate("after a restart", model, prompt, restore)]


def _load(model_name: str, prompt_file: Path | None) -> tuple[Any, list[int]]:
    logbook = Request(_logbook(30 if model_name == BUILTIN else 90))
    request = read_prompt(prompt_file) if prompt_file else logbook
    note(f"loading {model_name}")
    prompt = tokenize(model_name, request)
    if len(prompt) < BLOCK_TOKENS:
        raise BadInput(f"{prompt_file}: its {len(prompt)} tokens do not fill one block")
    model = load_model(model_name, DTYPE)
    check_prompt(model, prompt_file or "the built-in prompt", prompt, NEW_TOKENS)
    return model, prompt


def _recompute(model: Any, prompt: list[int]) -> Run:
    note(f"recomputing a prompt of {len(prompt)} tokens")
    return _generate("recompute", model, prompt)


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


def _capacity(model: Any, prompt: list[int]) -> int:
    """Room for the prompt even if every attention head has keys and values of its own."""
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", 0)
    width = max(config.hidden_size, heads * (getattr(config, "head_dim", None) or 0))
    kv_bytes: int = len(prompt) * config.num_hidden_layers * 2 * width * model.dtype.itemsize
    return kv_bytes + STATE_BYTES


def _open_cache(model: Any, capacity: int | None, settings: GivenSettings) -> "PromptCache":
    from tiering.transformers import PromptCache

    sized: GivenSettings = {"capacity": capacity} if capacity else {}
    with starting_node():
        return PromptCache(model, block_tokens=BLOCK_TOKENS, **sized | settings)


@contextmanager
def _producer(*arguments: object) -> Iterator[Child]:
    note("prefilling it in a second process")
    with Child(_Producer, *arguments) as child:
        child.call("address")  # It answers once it has prefilled.
        yield child


class _Producer:
    def __init__(
        self, model_name: str, prompt: list[int], capacity: int | None, settings: GivenSettings
    ) -> None:
        self._cache = _open_cache(load_model(model_name, DTYPE), capacity, settings)
        self._prompt, self._past = prompt, self._cache.prefill(prompt)
        self._cache.save(prompt, self._past)

    def address(self) -> str:
        return self._cache.tier.address

    def offer(self) -> Remote:
        return self._cache.offer(self._prompt, self._past)


def _logbook(num_days: int) -> str:
    winds = ("north", "east", "south", "west")
    cargoes = ("timber", "salt", "wool", "copper", "barley", "glass", "tea")
    days = (
        f"Day {day}: the wind blew from the {winds[day % 4]}, and {day * 7 % 11 + 2} ships "
        f"came in with {cargoes[day % 7]}.\n"
        for day in range(1, num_days + 1)
    )
    return f"The harbour master's log.\n\n{''.join(days)}\nIn short, the log shows that"
