"""The keys that a vLLM server gives to a prompt, from vLLM's own hashing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Annotated, NamedTuple

import typer

from kvpeer.console import BadInput, Failure
from p2p.core.layout import Layout, masked

HASHES = ("sha256", "sha256_cbor", "xxhash", "xxhash_cbor")

BlockSize = Annotated[
    int | None,
    typer.Option(
        metavar="TOKENS",
        min=1,
        help="For a stock vLLM server, its --block-size. A wrong value in any --vllm flag reads "
        "as a miss. They derive a prompt's keys, which needs vLLM installed here.",
    ),
]
ChunkSize = Annotated[
    int | None,
    typer.Option(
        metavar="TOKENS",
        min=1,
        help="For a stock server, the block_size in its kv_connector_extra_config, if it has one.",
    ),
]
Lookahead = Annotated[
    int | None,
    typer.Option(
        metavar="TOKENS",
        min=0,
        help="For a stock server with a draft model such as EAGLE or MTP, its "
        "num_hash_lookahead_tokens, which is usually 1.",
    ),
]
Hash = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="For any vLLM server, its --prefix-caching-hash-algo.  [default: sha256]",
    ),
]


@dataclass(frozen=True)
class VllmFlags:
    """What the user says about a server, since no handshake does."""

    block_size: int | None = None
    chunk_size: int | None = None
    hash: str | None = None
    lookahead: int | None = None

    def __post_init__(self) -> None:
        if self.hash not in (None, *HASHES):
            raise BadInput(f"--vllm-hash must be one of {', '.join(HASHES)}, not {self.hash!r}")
        if self.chunk_size and (not self.block_size or self.chunk_size % self.block_size):
            raise BadInput("--vllm-chunk-size must be a multiple of --vllm-block-size")

    def __bool__(self) -> bool:
        return bool(self.block_size or self.hash or self.lookahead)


def is_vllm(layout: Layout) -> bool:
    return bool(layout.hash_seed)


def vllm_keys(
    token_ids: list[int], salt: str, peer: str, layout: Layout, flags: VllmFlags
) -> list[bytes]:
    """Full-attention groups' keys in token order, then each sliding window's at the end.

    They are those of a request with no images and no LoRA adapter. A stock server states no
    groups, so there they cover only the first.
    """
    hash_tokens, lookahead, group_tokens, windows = _geometry(peer, layout, flags)
    with _quietly():
        try:
            import_module("tiering.vllm")  # It checks the version, whose hashes may differ.
        except ImportError as error:
            raise Failure(f"{peer} has vLLM's keys, so use --keys here: {error}") from None
        from vllm import SamplingParams
        from vllm.utils.hashing import get_hash_fn_by_name
        from vllm.v1.core import kv_cache_utils
        from vllm.v1.kv_offload.base import make_offload_key
        from vllm.v1.request import Request

    hash_function = get_hash_fn_by_name(flags.hash or "sha256")
    kv_cache_utils.NONE_HASH = hash_function(layout.hash_seed)  # The start of every chain.
    hasher = kv_cache_utils.get_request_block_hasher(hash_tokens, hash_function, lookahead)
    request = Request("", token_ids, SamplingParams(), None, cache_salt=salt, block_hasher=hasher)
    whole, last_windows = [], []
    loadable = len(token_ids) - max(lookahead, 1)  # The last token is always computed.
    for count, block_hash in enumerate(request.block_hashes, start=1):
        for group, tokens in group_tokens.items():
            chunks, is_partial = divmod(count * hash_tokens, tokens)
            if is_partial:
                continue
            if group not in windows:
                whole.append(make_offload_key(block_hash, group))
            elif 0 <= loadable // tokens - chunks < windows[group]:
                last_windows.append(make_offload_key(block_hash, group))
    return masked([*whole, *last_windows], layout.weights)


class _Geometry(NamedTuple):
    hash_tokens: int
    lookahead: int  # Tokens after a block that its hash covers, since a draft model reads them.
    group_tokens: dict[int, int]  # In one key of each group.
    windows: dict[int, int]  # The keys in each sliding group's window.


def _geometry(peer: str, layout: Layout, flags: VllmFlags) -> _Geometry:
    """What a peer states wins, so one set of flags works for stock and kvpeer servers alike."""
    fields, lookahead = layout.fields, flags.lookahead or 0
    if "group_tokens" not in fields:
        if not flags.block_size:
            raise BadInput(f"{peer} does not state its block size, so give --vllm-block-size")
        return _Geometry(flags.block_size, lookahead, {0: flags.chunk_size or flags.block_size}, {})
    try:
        windows = fields.get("group_windows")
        return _Geometry(
            _number(fields.get("tokens_per_hash", ""), at_least=1),
            _number(fields.get("hash_lookahead_tokens", str(lookahead)), at_least=0),
            _by_group(fields["group_tokens"]),
            _by_group(windows) if windows else {},
        )
    except ValueError:
        raise Failure(f"{peer} states block sizes that make no sense; use --keys") from None


def _by_group(text: str) -> dict[int, int]:
    pairs = (item.split(":") for item in text.split(","))
    return {_number(group, at_least=0): _number(size, at_least=1) for group, size in pairs}


def _number(text: str, at_least: int) -> int:
    if not at_least <= int(text) < 1 << 32:
        raise ValueError(text)
    return int(text)


@contextmanager
def _quietly() -> Iterator[None]:
    """Importing vLLM logs about GPUs and kernels, on stdout, which may have to be JSON."""
    logging.disable(logging.CRITICAL)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
