"""What an engine calls: a `Tier` of KV blocks that it shares with its peers."""

from p2p import Layout, Reason
from tiering.keys import Model, salted
from tiering.moving.mover import Moved
from tiering.node.blocks import Blocks, Reservation
from tiering.node.load import Load
from tiering.node.offer import Offer, Remote
from tiering.node.parts import Parts
from tiering.params import Params, parse_params
from tiering.ranks.ranks import RankLoad, Ranks
from tiering.ranks.shard import Shard
from tiering.results import LoadResult, LookupResult
from tiering.tier import Tier, attach

__all__ = [
    "Blocks",
    "Layout",
    "Load",
    "LoadResult",
    "LookupResult",
    "Model",
    "Moved",
    "Offer",
    "Params",
    "Parts",
    "RankLoad",
    "Ranks",
    "Reason",
    "Remote",
    "Reservation",
    "Shard",
    "Tier",
    "attach",
    "parse_params",
    "salted",
]
