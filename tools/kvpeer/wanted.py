"""The keys that `fetch` and `lookup` ask for: those of a file, or those of a prompt."""

from dataclasses import dataclass
from pathlib import Path

from kvpeer.console import BadInput, Failure
from kvpeer.files.keyfile import read_keys
from kvpeer.files.promptfile import read_prompt
from kvpeer.models import tokenize
from kvpeer.vllm_keys import VllmFlags, is_vllm, vllm_keys
from p2p import PeerInfo
from tiering import Model


@dataclass(frozen=True)
class Prompt:
    path: Path
    model_name: str
    token_ids: list[int]
    salt: str
    vllm: VllmFlags


Wanted = list[bytes] | Prompt


def read_wanted(
    key_file: Path | None,
    model_name: str | None,
    prompt_file: Path | None,
    salt: str,
    vllm: VllmFlags,
) -> Wanted:
    """Check everything that can be checked without a peer."""
    if key_file and vllm:
        raise BadInput("the --vllm flags derive keys from a prompt, so they do not go with --keys")
    if key_file and not (model_name or prompt_file or salt):
        return read_keys(key_file)
    if key_file or not (model_name and prompt_file):
        raise BadInput("give either --keys, or --model with --prompt-file (and perhaps --salt)")
    request = read_prompt(prompt_file, salt)
    return Prompt(prompt_file, model_name, tokenize(model_name, request), request.cache_salt, vllm)


def keys_for(wanted: Wanted, peer: PeerInfo) -> list[bytes]:
    if not isinstance(wanted, Prompt):
        return wanted
    keys = derive_keys(wanted, peer)
    if not keys:
        raise BadInput(f"{wanted.path}: its {len(wanted.token_ids)} tokens do not fill one block")
    return keys


def derive_keys(prompt: Prompt, peer: PeerInfo) -> list[bytes]:
    """The keys that `peer` gives to a prompt. It states its identity, so no weights are needed."""
    served = peer.layout.model_name
    if served and _last_part(served) != _last_part(prompt.model_name):
        raise Failure(f"{peer.address} serves {served!r}, not {prompt.model_name!r}")
    if is_vllm(peer.layout):
        return vllm_keys(prompt.token_ids, prompt.salt, peer.address, peer.layout, prompt.vllm)
    try:
        model = Model.from_layout(peer.layout)
    except ValueError:
        raise Failure(f"{peer.address} does not say which model it serves; use --keys") from None
    return model.keys(prompt.token_ids, prompt.salt)


def _last_part(model_name: str) -> str:
    """One model may be org/name on the hub and /models/name on a disk."""
    path = Path(model_name)
    return (path.resolve() if path.is_dir() else path).name.casefold()
