"""What an engine calls: a `Tier` of KV blocks that it shares with its peers."""

from p2p import Layout, Reason
from tiering.blocks import Blocks, Reservation
from tiering.handoff import Offer, Remote
from tiering.keys import Model
from tiering.load import Load
from tiering.parts import Parts
from tiering.results import LoadResult, LookupResult
from tiering.tier import Tier

__all__ = [
    "Blocks",
    "Layout",
    "Load",
    "LoadResult",
    "LookupResult",
    "Model",
    "Offer",
    "Parts",
    "Reason",
    "Remote",
    "Reservation",
    "Tier",
]
