"""Moves a fetch to disk in pieces, through a pool that holds one piece."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from tempfile import TemporaryFile

from kvpeer.client.choice import Choice
from kvpeer.client.peers import Deadline, meet, open_tier
from kvpeer.client.wanted import Wanted, choose_model
from kvpeer.console import BadInput, Failure, cause, progress_bar
from kvpeer.files.snapshot import SnapshotWriter
from kvpeer.flags import GivenSettings
from p2p import PeerError, Settings
from tiering import Load, Reason, Tier

PIECE_BYTES = 64 << 20
PIECE_BLOCKS = 16_384
_ABSENT = {"down": Reason.UNREACHABLE, "silent": Reason.STALLED, "failing": Reason.PEER_DOWN}


@dataclass
class Report:
    """What `fetch --json` prints."""

    requested: int = 0
    fetched: int = 0
    bytes: int = 0
    seconds: float = 0
    reason: Reason = Reason.COMPLETE
    detail: str = ""
    out: str | None = None


def check_output(out: Path, inputs: Iterable[Path | None], name: str = "--out") -> None:
    try:
        if out.exists() and not out.is_file():
            raise BadInput(f"{out}: {name} must be a regular file")
        if out.exists() and not os.access(out, os.W_OK):
            raise BadInput(f"{out}: the file is read-only")
        if out.exists() and any(path and path.exists() and path.samefile(out) for path in inputs):
            raise BadInput(f"{out}: --out would replace the input")
        TemporaryFile(dir=out.resolve().parent).close()
    except (OSError, RuntimeError) as error:  # A loop of symbolic links is a RuntimeError.
        raise BadInput(f"{out}: cannot write there: {cause(error)}") from None


def download(
    peers: Sequence[str],
    wanted: Wanted,
    out: Path,
    settings: GivenSettings,
    timeout_s: float | None,
    choice: Choice,
) -> Report:
    report = Report(requested=len(wanted) if isinstance(wanted, list) else 0)
    deadline = Deadline(timeout_s)
    limits = Settings.parse(settings)
    try:
        first, sources = meet(peers, settings, deadline, choice)
        layout, keys = choose_model(first, sources[0], choice, wanted, settings)
        report.requested = len(keys)
        num_slots = max(1, PIECE_BYTES // layout.block_bytes)
        num_slots = min(num_slots, PIECE_BLOCKS, limits.max_load_blocks, len(keys))
        with (
            open_tier(first, layout, sources[0], num_slots, settings) as tier,
            SnapshotWriter(out.resolve(), [layout], keys) as writer,
        ):
            # With --timeout, a slow link may spend all of it on one piece.
            piece_timeout_s = settings.get("load_timeout_s", timeout_s or limits.load_timeout_s)
            reason, detail = _copy(tier, keys, sources, writer, deadline, piece_timeout_s)
            report.reason, report.detail = reason, detail
            report.seconds = deadline.elapsed_s()
            report.fetched = writer.num_blocks
            report.bytes = writer.num_blocks * layout.block_bytes
            if writer.num_blocks:
                path = out if reason in (Reason.COMPLETE, Reason.MISS) else free_name(out)
                writer.save(path.resolve())
                report.out = str(path)
    except PeerError as error:
        report.reason, report.detail = error.reason, str(error)
        report.seconds = deadline.elapsed_s()
    except OSError as error:
        raise Failure(f"{out}: {cause(error)}") from None
    return report


def _copy(
    tier: Tier,
    keys: list[bytes],
    sources: list[str],
    writer: SnapshotWriter,
    deadline: Deadline,
    piece_timeout_s: float,
) -> tuple[Reason, str]:
    """Append the leading run of `keys` to `writer`, and say why it ended."""
    with progress_bar("fetching blocks", len(keys)) as show:
        for start in range(0, len(keys), tier.num_slots):
            if not (timeout_s := deadline.left_s(piece_timeout_s)):
                return Reason.TIMEOUT, f"ran out of time with {', '.join(sources)}"
            piece = keys[start : start + tier.num_slots]
            distinct = list(dict.fromkeys(piece))  # Prompts that share a prefix repeat keys.
            with tier.load(distinct, peer=sources, timeout_s=timeout_s) as load:
                while not _ends_within(load, 0.1):
                    show(start + load.progress)
                result = load.result()
                with tier.get(distinct[: result.usable]) as blocks:
                    index_of = {key: index for index, key in enumerate(distinct[: len(blocks)])}
                    for key in takewhile(index_of.__contains__, piece):
                        writer.append(blocks[index_of[key]])
            show(writer.num_blocks)
            if result.reason is Reason.MISS and (absence := _absence(tier)):
                return absence
            if result.reason != Reason.COMPLETE:
                return result.reason, _naming(sources, result.detail)
    return Reason.COMPLETE, ""


def _absence(tier: Tier) -> tuple[Reason, str] | None:
    """A member that could not be asked may hold the rest, so to a script that is a failure."""
    for peer in tier.status().peers:
        if peer.state in _ABSENT:
            return _ABSENT[peer.state], f"{peer.address} is {peer.state}, and no other has the rest"
    return None


def _naming(sources: list[str], detail: str) -> str:
    if any(peer in detail for peer in sources):
        return detail
    return f"{detail} (asked {', '.join(sources)})".lstrip()


def _ends_within(load: Load, seconds: float) -> bool:
    with suppress(TimeoutError):
        load.result(seconds)
    return load.done()


def free_name(out: Path) -> Path:
    """A failed fetch keeps what arrived, but never at the cost of an existing file."""
    numbered = (Path(f"{out}.partial{number or ''}") for number in count())
    return next(path for path in numbered if not path.exists()) if out.exists() else out
