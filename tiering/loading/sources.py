"""Where blocks can come from. A source says what it holds, fills slots, and can be cancelled."""

from collections.abc import Callable, Sequence
from functools import partial

from p2p.interface import Discovery, Driver
from tiering.loading.policy import Policy


class Sources:
    """Every source is a peer, named by its address. Lives on the driver's thread."""

    def __init__(self, driver: Driver, discovery: Discovery) -> None:
        self._call, self._discovery = driver.call, discovery
        node = driver.node
        self.context = node.context
        self.policy = Policy(node.context)
        self.probe, self.fetch, self.cancel = node.probe, node.fetch, node.cancel
        self.busy_at, self.is_self, self.is_stock = node.busy_at, node.is_self, node.is_stock
        self.is_spent = node.is_spent

    def discover(self, keys: Sequence[bytes], reply: Callable[[list[str]], None]) -> None:
        """Name those that are worth asking about these keys."""
        self._discovery.candidates(keys, lambda peers: self._call(partial(reply, peers)))
