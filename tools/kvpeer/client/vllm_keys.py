"""The keys that a vLLM server gives to a prompt.

Importing vLLM takes many seconds, and a node need not have it. So its hashing is done again here,
and a test compares the keys with those that its scheduler stores.
"""

import hashlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple

import cbor2
import typer
from xxhash import xxh3_128_digest

from kvpeer.console import BadInput, Failure
from p2p.core.layout import HASH_LABEL, ROOT_SUFFIX, Layout, masked

_pickled, _cbor = partial(pickle.dumps, protocol=5), partial(cbor2.dumps, canonical=True)
HASHES: dict[str, Callable[[object], bytes]] = {
    "sha256": lambda value: hashlib.sha256(_pickled(value)).digest(),
    "sha256_cbor": lambda value: hashlib.sha256(_cbor(value)).digest(),
    "xxhash": lambda value: xxh3_128_digest(_pickled(value)),
    "xxhash_cbor": lambda value: xxh3_128_digest(_cbor(value)),
}


def _tokens_flag(name: str, help: str, least: int = 1) -> Any:
    return typer.Option(name, metavar="TOKENS", min=least, help=help)


@dataclass(frozen=True)
class VllmFlags:
    """What the user says about a server, since no handshake does."""

    block_size: Annotated[
        int | None,
        _tokens_flag(
            "--vllm-block-size",
            "For a stock vLLM server, its --block-size. A wrong value in any --vllm flag reads "
            "as a miss.",
        ),
    ] = None
    chunk_size: Annotated[
        int | None,
        _tokens_flag(
            "--vllm-chunk-size",
            "For a stock server, the block_size in its kv_connector_extra_config, if it has one.",
        ),
    ] = None
    hash: Annotated[
        str | None,
        typer.Option(
            "--vllm-hash",
            metavar="NAME",
            help="For a stock server, its --prefix-caching-hash-algo.  [default: sha256]",
        ),
    ] = None
    lookahead: Annotated[
        int | None,
        _tokens_flag(
            "--vllm-lookahead",
            "For a stock server with a draft model such as EAGLE or MTP, its "
            "num_hash_lookahead_tokens, which is usually 1.",
            least=0,
        ),
    ] = None
    with_root: bool = False  # Add the key from which all of the prompt's blocks descend.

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
    token_ids: Sequence[int], salt: str, peer: str, layout: Layout, flags: VllmFlags
) -> dict[bytes, range]:
    """Full-attention groups' keys in token order, then each sliding window's at the end.

    Each comes with the places of its tokens. They are those of a request with no images and no
    LoRA adapter. A stock server states no groups, so there they cover only the first.
    """
    hash_tokens, lookahead, group_tokens, windows = _geometry(peer, layout, flags)
    hash = HASHES.get(layout.fields.get(HASH_LABEL) or flags.hash or "sha256")
    if hash is None:
        raise Failure(f"{peer} has a kind of hash that this release lacks; use --keys")
    hashes = [*_hashes(token_ids, salt, hash, hash(layout.hash_seed), hash_tokens, lookahead)]
    whole, last_windows = {}, {}
    loadable = len(token_ids) - max(lookahead, 1)  # The last token is always computed.
    for count, block_hash in enumerate(hashes, start=1):
        for group, tokens in group_tokens.items():
            chunks, is_partial = divmod(count * hash_tokens, tokens)
            if is_partial:
                continue
            places = range((chunks - 1) * tokens, chunks * tokens)
            if group not in windows:
                whole[block_hash + group.to_bytes(4)] = places
            elif 0 <= loadable // tokens - chunks < windows[group]:
                last_windows[block_hash + group.to_bytes(4)] = places
    keys = whole | last_windows
    root = {first + ROOT_SUFFIX: range(0) for first in hashes[:1] if flags.with_root}
    return dict(zip(masked([*keys], layout.weights), keys.values(), strict=True)) | root


def _hashes(
    token_ids: Sequence[int],
    salt: str,
    hash: Callable[[object], bytes],
    last: bytes,
    size: int,
    lookahead: int,
) -> Iterator[bytes]:
    for end in range(size, len(token_ids) - lookahead + 1, size):
        extra: object = (("cache_salt", salt),) if salt and end == size else None
        if lookahead:
            extra = (extra, *token_ids[end : end + lookahead])
        yield (last := hash((last, tuple(token_ids[end - size : end]), extra)))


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
