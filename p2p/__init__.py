"""The protocol: keys, slots and peers, and nothing of tokens or tensors."""

from p2p.core.layout import Layout
from p2p.core.reasons import Reason
from p2p.core.settings import Settings
from p2p.core.status import Status
from p2p.inquiry import PeerError, PeerInfo, inquire
from p2p.parts import open_link, open_transport

__all__ = [
    "Layout",
    "PeerError",
    "PeerInfo",
    "Reason",
    "Settings",
    "Status",
    "inquire",
    "open_link",
    "open_transport",
]
