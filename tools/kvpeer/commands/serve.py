"""`kvpeer serve`: hold blocks for peers until a signal says to stop."""

import signal
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvpeer.console import BadInput, note, progress_bar, say, starting_node
from kvpeer.flags import GivenSettings, Salt, size_of, with_settings

if TYPE_CHECKING:
    from tiering import Tier

DEFAULT_BLOCK_BYTES = "256KiB"

# Gives a running tier, and how many blocks it holds.
Filled = Generator[tuple["Tier", int], None, None]


class Dtype(StrEnum):
    AUTO = "auto"
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


@with_settings
def serve(
    load: Annotated[
        Path | None, typer.Option(metavar="SNAPSHOT", help="Serve this snapshot's blocks.")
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
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")
    ] = None,
    *,
    settings: GivenSettings,
) -> None:
    """Serve a snapshot's blocks, or the KV of prompts, to peers."""
    if sum(source is not None for source in (load, model, block_bytes)) > 1:
        raise BadInput("give only one of --load, --model and --block-bytes")
    if model is None and (prompt_file or salt or dtype != Dtype.AUTO):
        raise BadInput("--prompt-file, --dtype and --salt need --model")
    capacity_bytes = size_of("--capacity", capacity)

    # Set SIGINT too, since a shell starts background jobs with it ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        from kvpeer.exporter import Exporter

        exporter = None if metrics is None else Exporter(metrics)
        if load is not None:
            filled = _from_snapshot(load, capacity_bytes, settings)
        elif model is not None:
            filled = _from_prompts(model, dtype, prompt_file or [], salt, capacity_bytes, settings)
        else:
            size = size_of("--block-bytes", block_bytes or DEFAULT_BLOCK_BYTES)
            filled = _empty(size, capacity_bytes, settings)
        with filled as (tier, num_blocks):
            if exporter:
                exporter.export(tier)
                note(f"metrics are at {exporter.url}")
            _serve_for_ever(tier, num_blocks)


@contextmanager
def _empty(block_bytes: int, capacity: int, settings: GivenSettings) -> Filled:
    from tiering import Layout, Tier

    with starting_node():
        tier = Tier(Layout(block_bytes), capacity, **settings)
    with tier:
        yield tier, 0


@contextmanager
def _from_snapshot(path: Path, capacity: int, settings: GivenSettings) -> Filled:
    from kvpeer.files.snapshot import Snapshot
    from tiering import Tier

    snapshot = Snapshot(path)
    num_blocks = len(set(snapshot.keys))
    _check_fit(f"{path}: its", num_blocks, snapshot.layout.block_bytes, capacity)
    with starting_node():
        tier = Tier(snapshot.layout, capacity, **settings)
    with tier:
        tier.put(snapshot.keys, snapshot.blocks())
        del snapshot  # Unmaps the file.
        yield tier, num_blocks


@contextmanager
def _from_prompts(
    name: str, dtype: str, paths: list[Path], salt: str, capacity: int, settings: GivenSettings
) -> Filled:
    from kvpeer.files.textfile import read_prompt
    from kvpeer.models import check_length, load_model, tokenize

    texts = [read_prompt(path) for path in paths]
    prompts = [tokenize(name, text) for text in texts]
    model = load_model(name, str(dtype))
    for path, token_ids in zip(paths, prompts, strict=True):
        check_length(model, path, len(token_ids))

    from tiering.transformers import PromptCache

    with starting_node():
        cache = PromptCache(model, capacity, **settings)
    with cache:
        keys = {key for token_ids in prompts for key in cache.identity.keys(token_ids, salt)}
        _check_fit("the prompts'", len(keys), cache.identity.block_bytes, capacity)
        with progress_bar("prefilling", len(prompts)) as show:
            for count, token_ids in enumerate(prompts, start=1):
                cache.save(token_ids, cache.prefill(token_ids), salt=salt)
                show(count)
        yield cache.tier, len(keys)


def _check_fit(whose: str, num_blocks: int, block_bytes: int, capacity: int) -> None:
    from tiering.sizes import format_size

    if (needed := num_blocks * block_bytes) > capacity:
        raise BadInput(
            f"{whose} {num_blocks} blocks need {format_size(needed)} ({needed} bytes), "
            f"but --capacity is {format_size(capacity)}"
        )


def _serve_for_ever(tier: "Tier", num_blocks: int) -> None:
    from tiering.sizes import format_size

    size = format_size(tier.layout.block_bytes)
    note(f"holding {num_blocks} blocks of {size}, in a pool of {tier.num_slots} slots")
    if tier.settings.peers:
        note(f"in a directory, this model's namespace is {tier.layout.namespace}")
    say(f"listening on {tier.address}")
    while True:
        time.sleep(0.5)  # A signal that lands on another thread does not end a longer sleep.
