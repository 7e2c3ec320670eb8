"""The one check of a load's size, for pulls, hand-offs and pushes alike."""

from p2p.core.settings import Settings


def too_large(blocks: int, num_slots: int | None, settings: Settings) -> str:
    """Why a load of so many blocks can never run, or nothing. With None, an engine gives slots."""
    if blocks > settings.max_load_blocks:
        return f"{blocks} blocks are more than max_load_blocks ({settings.max_load_blocks})"
    if num_slots is not None and blocks > num_slots:
        return f"{blocks} blocks can never fit a pool of {num_slots}"
    return ""
