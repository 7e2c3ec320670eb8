"""`kvpeer serve`: hold blocks for peers until a signal says to stop."""

import gc
import mmap
import re
import signal
import time
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from kvpeer.console import BadInput, progress_bar, say, starting_node
from kvpeer.flags import GivenSettings, Salt, size_of, with_settings
from kvpeer.serving.logs import LogFormat, LogLevel, log_to_stderr
from p2p.core.sizes import format_size
from transports.log import logger
from transports.pages import total_bytes

if TYPE_CHECKING:
    from kvpeer.files.snapshot import Snapshot
    from p2p import Status
    from tiering.node.local import LocalClient
    from tiering.node.node import Node

MODELS_SHOWN = 8  # A disk may hold thousands. `kvpeer status` has them all.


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
        typer.Option(metavar="SIZE", help="Begin with an empty model whose blocks have this size."),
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
        typer.Option(
            metavar="HOST:PORT", help="Serve /metrics, /livez, /readyz and /holders here."
        ),
    ] = None,
    socket: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Let this host's engines attach here.")
    ] = None,
    socket_mode: Annotated[
        str | None,
        typer.Option(metavar="OCTAL", help="Who may attach, as for chmod.  [default: 600]"),
    ] = None,
    log_format: Annotated[LogFormat, typer.Option(help="How to write the log.")] = LogFormat.TEXT,
    log_level: Annotated[LogLevel, typer.Option(help="The least to log.")] = LogLevel.INFO,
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
        raise BadInput("with --socket the node takes its models from its engines: drop --model")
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
        from kvpeer.serving.exporter import Exporter
        from kvpeer.serving.holders import Holders

        log_to_stderr(log_format, log_level)
        exporter = None if metrics is None else Exporter(metrics)
        with ExitStack() as stack:
            if model is not None:
                prompts = prompt_file or []
                node = stack.enter_context(
                    _from_prompts(model, dtype, prompts, salt, capacity_bytes, settings)
                )
            else:
                size = size_of("--block-bytes", block_bytes) if block_bytes else None
                snapshots = _check_snapshots(load or [], capacity_bytes)
                with starting_node():
                    node = _open(stack, capacity_bytes, settings, socket, mode, snapshots, size)
            _describe(node.status(), node.settings.disk)
            if socket:
                logger.info("engines can attach at %s", socket)
            if exporter:
                exporter.export(node.status, Holders(node))
                logger.info("metrics are at %s", exporter.url)
            gc.freeze()  # Or each full collection would stop the node to walk all of torch.
            _serve_until_stopped(node.address)
            _evacuate(node)
        logger.info("stopped")


def _serve_until_stopped(address: str) -> None:
    """Returns on SIGTERM or Ctrl-C. A second raises `KeyboardInterrupt`."""
    with suppress(KeyboardInterrupt):
        say(f"listening on {address}")
        while True:  # A signal that lands on another thread does not end a long sleep.
            time.sleep(0.5)


def _evacuate(node: "Node") -> None:
    if node.settings.peers and (limit_s := node.settings.evacuate_timeout_s):
        logger.info("evacuating for up to %g s; a second signal stops at once", limit_s)
        logger.info("%s", node.evacuate())


def _check_snapshots(paths: list[Path], capacity: int) -> list["Snapshot"]:
    from kvpeer.files.snapshot import Snapshot, fit

    snapshots = list(map(Snapshot, paths))
    if not fit(snapshots, capacity):
        whose = f"{', '.join(map(str, paths))}: {'its' if len(paths) == 1 else 'their'}"
        num_blocks = sum(each.num_blocks for each in snapshots)
        _check_fit(whose, num_blocks, sum(each.all_bytes for each in snapshots), capacity)
    return snapshots


def _open(
    stack: ExitStack,
    capacity: int,
    given: GivenSettings,
    socket: Path | None,
    mode: str,
    snapshots: list["Snapshot"],
    block_bytes: int | None,
) -> "Node":
    from p2p import Layout, Settings
    from tiering.host.server import HostServer
    from tiering.moving.mover import in_pieces
    from tiering.node.node import Node

    settings = Settings.parse(given)
    server = HostServer(socket, capacity, settings, int(mode, 8)) if socket else None
    node = server.node if server else Node(capacity, settings)
    stack.enter_context(server or node)
    empty = [Layout(block_bytes)] if block_bytes else []
    for layout in [*empty, *(layout for each in snapshots for layout in each.layouts)]:
        stack.enter_context(node.holding(layout))
    (server or node).start()
    for each in snapshots:
        blocks = zip(each.entries(), each.blocks(), strict=True)
        for piece in in_pieces(blocks, lambda pair: len(pair[1])):
            node.put(piece)
    return node


@contextmanager
def _from_prompts(
    name: str, dtype: str, paths: list[Path], salt: str, capacity: int, settings: GivenSettings
) -> Generator["Node", None, None]:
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
        _check_fit("the prompts'", len(keys), len(keys) * cache.identity.block_bytes, capacity)
        with progress_bar("prefilling", len(prompts)) as show:
            for count, (token_ids, own_salt) in enumerate(prompts, start=1):
                cache.save(token_ids, cache.prefill(token_ids), salt=own_salt)
                show(count)
        yield cast("LocalClient", cache.tier.client).node


def _check_fit(whose: str, num_blocks: int, needed: int, capacity: int) -> None:
    if needed > capacity:
        raise BadInput(
            f"{whose} {num_blocks} blocks need {format_size(needed)} ({needed} bytes), "
            f"but --capacity is {format_size(capacity)}"
        )


def _describe(status: "Status", folder: str | None) -> None:
    room = format_size(status.pool.bytes)
    logger.info("kvpeer %s is at %s, with a pool of %s", status.version, status.address, room)
    for model in status.models[:MODELS_SHOWN]:
        size = format_size(model.layout.block_bytes)
        logger.info("holding %s blocks of %s, of %s", model.stored, size, model.layout.title)
    if status.disk:
        logger.info("%d blocks are in %s", status.disk.stored, folder)
