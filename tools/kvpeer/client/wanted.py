"""The keys that `fetch` and `lookup` ask for: those of a file, or those of a prompt."""

from dataclasses import dataclass
from pathlib import Path

from kvpeer.client.choice import Choice
from kvpeer.client.peers import open_node
from kvpeer.client.vllm_keys import VllmFlags, is_vllm, vllm_keys
from kvpeer.console import BadInput, Failure
from kvpeer.files.keyfile import read_keys
from kvpeer.files.promptfile import read_prompt
from kvpeer.flags import GivenSettings, KeyFlags
from kvpeer.models import tokenize
from p2p import Layout, PeerInfo
from tiering import Model, Tier
from tiering.node.local import LocalClient


@dataclass(frozen=True)
class Prompt:
    path: Path
    token_ids: list[int]
    salt: str
    vllm: VllmFlags


Wanted = list[bytes] | Prompt


def read_wanted(flags: KeyFlags, vllm: VllmFlags) -> Wanted:
    """Check everything that can be checked without a peer."""
    if flags.keys and vllm:
        raise BadInput("the --vllm flags derive keys from a prompt, so they do not go with --keys")
    if flags.keys and not (flags.prompt_file or flags.salt):
        return read_keys(flags.keys)
    if flags.keys or not (flags.model and flags.prompt_file):
        raise BadInput("give either --keys, or --model with --prompt-file (and perhaps --salt)")
    request = read_prompt(flags.prompt_file, flags.salt)
    return Prompt(flags.prompt_file, tokenize(flags.model, request), request.cache_salt, vllm)


def choose_model(
    peer: PeerInfo,
    address: str,
    choice: Choice,
    wanted: Wanted,
    settings: GivenSettings,
) -> tuple[Layout, list[bytes]]:
    """One model, and its keys. Of several that fit, it is the latest to have the first block."""
    layouts = choice.held_by([peer], peer.address) or [peer.layout]
    candidates = [(layout, keys_for(wanted, peer.address, layout)) for layout in layouts]
    if len(candidates) > 1:
        with open_node(address, max(layout.block_bytes for layout in layouts), settings) as node:
            for layout, keys in candidates:
                with Tier.over(LocalClient(node, layout)) as tier:
                    if all(tier.lookup(keys[:1], address).result().hits):
                        return layout, keys
    return candidates[0]


def prompt_keys(
    token_ids: list[int], salt: str, holder: str, layout: Layout, flags: VllmFlags
) -> dict[bytes, range]:
    """Each with the places of its tokens. A layout is enough, with no weights."""
    if is_vllm(layout):
        return vllm_keys(token_ids, salt, holder, layout, flags)
    try:
        model = Model.from_layout(layout)
    except ValueError:
        raise Failure(f"{holder} does not say which model it serves; use --keys") from None
    keys, size = model.keys(token_ids, salt), model.block_tokens
    return {key: range(at * size, (at + 1) * size) for at, key in enumerate(keys)}


def keys_for(wanted: Wanted, holder: str, layout: Layout) -> list[bytes]:
    if not isinstance(wanted, Prompt):
        return wanted
    keys = list(prompt_keys(wanted.token_ids, wanted.salt, holder, layout, wanted.vllm))
    if not keys:
        raise BadInput(f"{wanted.path}: its {len(wanted.token_ids)} tokens do not fill one block")
    return keys
