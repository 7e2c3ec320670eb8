"""What a node is built from. Replace a part to use another transport, or to inject faults."""

from collections.abc import Callable
from dataclasses import dataclass

from p2p import Settings, open_link, open_transport
from p2p.interface import Discovery, Driver, ThreadedDriver, open_discovery
from tiering.store.memory import Memory
from tiering.store.pool import Pool
from transports import ControlLink, DataTransport


@dataclass(frozen=True, kw_only=True)
class Parts:
    link: Callable[[Settings], ControlLink] = open_link
    transport: Callable[[memoryview, int, Settings], DataTransport] = open_transport
    # The simulator replaces these three.
    pool: Callable[[Memory, int], Pool] = Pool
    driver: Callable[[ControlLink, DataTransport, memoryview, Settings], Driver] = ThreadedDriver
    discovery: Callable[..., Discovery] = open_discovery
