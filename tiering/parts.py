"""What a tier is built from. Replace a part to use another transport, or to inject faults."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass

from p2p import Layout, Settings, open_link, open_transport
from p2p.interface import Discovery, Driver, ThreadedDriver, open_discovery
from tiering.service import Service
from tiering.store.pool import Pool
from transports import ControlLink, DataTransport

GetLayout = Callable[[], Layout]
OpenDriver = Callable[[ControlLink, DataTransport, memoryview, GetLayout, Settings], Driver]


@dataclass(frozen=True, kw_only=True)
class Parts:
    link: Callable[[Settings], ControlLink] = open_link
    transport: Callable[[memoryview, int, Settings], DataTransport] = open_transport
    # The simulator replaces these three.
    pool: Callable[[int, int], Pool] = Pool  # Given its slots, and a block's bytes.
    driver: OpenDriver = ThreadedDriver
    discovery: Callable[..., Discovery] = open_discovery


def assemble(
    parts: Parts,
    settings: Settings,
    pool: memoryview,
    block_bytes: int,
    layout: GetLayout,
    held_keys: Callable[[], list[bytes]] | None,
) -> Service:
    """Open the parts, closing them again if one fails. The owner then starts the driver."""
    with ExitStack() as on_error:
        link = parts.link(settings)
        on_error.callback(link.close)
        discovery = parts.discovery(settings.peers, address=link.address, held_keys=held_keys)
        on_error.callback(discovery.close)
        link.admission.follow(discovery)
        transport = parts.transport(pool, block_bytes, settings)
        on_error.callback(transport.close)
        driver = parts.driver(link, transport, pool, layout, settings)
        on_error.pop_all()
    return Service(driver, discovery)
