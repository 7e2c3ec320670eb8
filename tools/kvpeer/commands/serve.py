"""`kvpeer serve`: hold blocks for peers until a signal says to stop."""

import gc
import mmap
import re
import signal
import time
from collections.abc import Callable, Generator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvpeer.console import BadInput, note, progress_bar, say, starting_node
from kvpeer.flags import GivenSettings, Salt, size_of, with_settings
from p2p.core.sizes import format_size
from transports.pages import total_bytes

if TYPE_CHECKING:
    from tiering import Layout, Tier

DEFAULT_BLOCK_BYTES = "256KiB"

# Gives a running tier, and how many blocks it holds.
Filled = Generator[tuple["Tier", int], None, None]


class Dtype(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


@partial(with_settings, is_lasting=True)
def serve(
    load: Annotated[
        list[Path] | None,
        typer.Option(metavar="SNAPSHOT", help="Serve this snapshot's blocks. May be repeated."),
    ] = None,
    capacity: Annotated[str, typer.Option(metavar="SIZE", help="The size of the pool.")] = "1GiB",
    block_bytes: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE", help=f"An empty pool's block size.  [default: {DEFAULT_BLOCK_BYTES}]"
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="A hub name, a folder, or 'builtin'.")
    ] = None,
    prompt_file: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A prompt for --model to prefill. May be repeated."),
    ] = None,
    dtype: Annotated[Dtype, typer.Option(help="The dtype that --model runs in.")] = Dtype.AUTO,
    salt: Salt = "",
    metrics: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Serve /metrics, /livez and /readyz here."),
    ] = None,
    socket: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Let this host's engines attach here.")
    ] = None,
    socket_mode: Annotated[
        str | None,
        typer.Option(metavar="OCTAL", help="Who may attach, as for chmod.  [default: 600]"),
    ] = None,
    *,
    settings: GivenSettings,
) -> None:
    """Run a node: for this host's engines, or with a snapshot's blocks or prompts' KV."""
    if sum(source is not None for source in (load or None, model, block_bytes)) > 1:
        raise BadInput("give only one of --load, --model and --block-bytes")
    if model is None and (prompt_file or salt or dtype != Dtype.AUTO):
        raise BadInput("--prompt-file, --dtype and --salt need --model")
    if socket is None and socket_mode is not None:
        raise BadInput("--socket-mode needs --socket")
    if socket is not None and model is not None:
        raise BadInput("with --socket the node takes its model from the first engine: drop --model")
    if not re.fullmatch("0?[0-7]{3}", mode := socket_mode or "600"):
        raise BadInput(f"--socket-mode must be three octal digits, such as 660, not {mode!r}")
    capacity_bytes = size_of("--capacity", capacity)
    if socket and capacity.isdecimal() and capacity_bytes < mmap.PAGESIZE:
        raise BadInput(
            f"--capacity is {capacity} bytes, too few for an engine; is the unit missing?"
        )
    if capacity_bytes > (memory := total_bytes()):
        raise BadInput(
            f"--capacity is {format_size(capacity_bytes)}, but this host or container has "
            f"{format_size(memory)} of memory, so the node would be killed once it filled"
        )

    # Set SIGINT too, since a shell starts background jobs with it ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        from kvpeer.exporter import Exporter
        from tiering import Layout
        from tiering.host.keeper import Keeper
        from tiering.host.node import HostNode

        exporter = None if metrics is None else Exporter(metrics)
        with ExitStack() as stack:
            node: HostNode | Keeper | None = None

            def open_tier(layout: "Layout | None") -> "Tier":
                nonlocal node
                with starting_node():
                    if socket is None:
                        blank = Layout(size_of("--block-bytes", DEFAULT_BLOCK_BYTES))
                        node = Keeper(capacity_bytes, layout, blank, **settings)
                    else:
                        node = HostNode(socket, capacity_bytes, layout, int(mode, 8), **settings)
                stack.callback(node.close)
                return node.tier

            if model is not None:
                filled = _from_prompts(
                    model, dtype, prompt_file or [], salt, capacity_bytes, settings
                )
                tier, num_blocks = stack.enter_context(filled)
            elif load:
                tier, num_blocks = _from_snapshots(load, capacity_bytes, open_tier)
            else:
                layout = Layout(size_of("--block-bytes", block_bytes)) if block_bytes else None
                tier, num_blocks = open_tier(layout), 0
            if socket is None or load or block_bytes or tier.settings.disk:
                _describe(tier, num_blocks)
            if isinstance(node, HostNode):
                node.start()
                note(f"engines can attach at {socket}")
            if exporter:
                exporter.export((node or tier).status)
                note(f"metrics are at {exporter.url}")
            gc.freeze()  # Or each full collection would stop the node to walk all of torch.
            _serve_until_terminated(tier.address)
            _evacuate(node.tier if node else tier)


def _serve_until_terminated(address: str) -> None:
    """Returns on SIGTERM. Ctrl-C, or any signal after that one, raises `KeyboardInterrupt`."""

    def terminate(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        raise SystemExit

    with suppress(SystemExit):
        signal.signal(signal.SIGTERM, terminate)
        say(f"listening on {address}")
        while True:  # A signal that lands on another thread does not end a long sleep.
            time.sleep(0.5)


def _evacuate(tier: "Tier") -> None:
    if tier.settings.peers and (limit_s := tier.settings.evacuate_timeout_s):
        note(f"evacuating for up to {limit_s:g} s; a second signal stops at once")
        note(tier.evacuate())


def _from_snapshots(
    paths: list[Path], capacity: int, open_tier: Callable[["Layout"], "Tier"]
) -> tuple["Tier", int]:
    from kvpeer.files.snapshot import Snapshot, common_layout, fit
    from tiering.moving.mover import piece_blocks

    snapshots = list(map(Snapshot, paths))
    layout = common_layout(snapshots)
    if not fit(snapshots, capacity // layout.block_bytes):
        whose = f"{', '.join(map(str, paths))}: {'its' if len(paths) == 1 else 'their'}"
        _check_fit(whose, sum(each.num_blocks for each in snapshots), layout.block_bytes, capacity)
    tier = open_tier(layout)
    for snapshot in snapshots:
        entries, blocks = snapshot.entries(), snapshot.blocks()
        while piece := list(islice(entries, piece_blocks(layout))):
            tier._blocks.put(piece, islice(blocks, len(piece)))
    return tier, tier.status().pool.stored or 0


@contextmanager
def _from_prompts(
    name: str, dtype: str, paths: list[Path], salt: str, capacity: int, settings: GivenSettings
) -> Filled:
    from kvpeer.files.promptfile import read_prompt
    from kvpeer.models import check_prompt, load_model, tokenize

    requests = [read_prompt(path, salt) for path in paths]
    prompts = [(tokenize(name, request), request.cache_salt) for request in requests]
    model = load_model(name, str(dtype))
    for path, (token_ids, _) in zip(paths, prompts, strict=True):
        check_prompt(model, path, token_ids)

    from tiering.transformers import PromptCache

    with starting_node():
        cache = PromptCache(model, capacity, **settings)
    with cache:
        keys = {key for prompt in prompts for key in cache.identity.keys(*prompt)}
        _check_fit("the prompts'", len(keys), cache.identity.block_bytes, capacity)
        with progress_bar("prefilling", len(prompts)) as show:
            for count, (token_ids, own_salt) in enumerate(prompts, start=1):
                cache.save(token_ids, cache.prefill(token_ids), salt=own_salt)
                show(count)
        yield cache.tier, len(keys)


def _check_fit(whose: str, num_blocks: int, block_bytes: int, capacity: int) -> None:
    if (needed := num_blocks * block_bytes) > capacity:
        raise BadInput(
            f"{whose} {num_blocks} blocks need {format_size(needed)} ({needed} bytes), "
            f"but --capacity is {format_size(capacity)}"
        )


def _describe(tier: "Tier", num_blocks: int) -> None:
    size = format_size(tier.layout.block_bytes)
    note(f"holding {num_blocks} blocks of {size}, in a pool of {tier.num_slots} slots")
    if disk := tier.status().disk:
        note(f"{disk.stored} blocks are in {tier.settings.disk}, which has room for {disk.slots}")
    if tier.settings.peers:
        kind = "this model" if tier.layout.fingerprint else f"blocks of {size} with no model"
        note(f"to find {kind} in a directory, give --namespace={tier.layout.namespace}")
