"""`kvpeer pin` and `kvpeer unpin`: keep a prefix whatever the pressure, and stop keeping it."""

from typing import Annotated

import typer

from kvpeer.console import BadInput
from kvpeer.flags import (
    Fleet,
    GivenSettings,
    Json,
    KeyFile,
    ModelName,
    Namespace,
    PromptFile,
    Salt,
    Timeout,
    with_settings,
)
from kvpeer.vllm_keys import VllmFlags


@with_settings
def pin(
    fleet: Fleet,
    keys: KeyFile = None,
    model: ModelName = None,
    prompt_file: PromptFile = None,
    salt: Salt = "",
    namespace: Namespace = None,
    timeout: Timeout = None,
    as_json: Json = False,
    *,
    settings: GivenSettings,
) -> None:
    """Keep a prompt's blocks, or these keys', on every member that has them.

    Pins may take a quarter of a node's disk, or of its pool if it has no disk.

    Exits with 0 if each block is pinned on some member, 1 if not, and 2 for bad input.
    """
    from kvpeer.choice import Choice
    from kvpeer.moving.keeping import FleetRequest
    from kvpeer.wanted import read_wanted

    wanted = read_wanted(keys, model, prompt_file, salt, VllmFlags())
    choice = Choice(model, namespace, reads_prompt=prompt_file is not None)
    request = FleetRequest(fleet, choice, wanted, settings, timeout)
    request.run("pinned", request.pin, as_json)


@with_settings
def unpin(
    fleet: Fleet,
    everything: Annotated[bool, typer.Option("--all", help="Release every pin.")] = False,
    keys: KeyFile = None,
    model: ModelName = None,
    prompt_file: PromptFile = None,
    salt: Salt = "",
    namespace: Namespace = None,
    timeout: Timeout = None,
    as_json: Json = False,
    *,
    settings: GivenSettings,
) -> None:
    """Let a pinned prefix be evicted again, but for the part that a longer pin shares.

    Its last key, which `kvpeer status` shows, is enough to name it.

    Exits with 0 if every node did so, 1 if any did not, and 2 for bad input.
    """
    from kvpeer.choice import Choice
    from kvpeer.moving.keeping import FleetRequest
    from kvpeer.wanted import read_wanted

    if everything == bool(keys or prompt_file or salt):
        raise BadInput("give one of --all, --keys, or --model with --prompt-file")
    wanted = [] if everything else read_wanted(keys, model, prompt_file, salt, VllmFlags())
    choice = Choice(model, namespace, reads_prompt=prompt_file is not None)
    request = FleetRequest(fleet, choice, wanted, settings, timeout)
    request.run("unpinned", request.unpin, as_json)
