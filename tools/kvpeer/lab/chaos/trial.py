"""One run of one scenario: its nodes, the moves that scenarios share, and the closing checks."""

import random
import time
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from kvpeer.lab.chaos.blocks import LAYOUT
from kvpeer.lab.chaos.engine import CheckedLoad
from kvpeer.lab.chaos.peer import HostedEngine, Peer
from kvpeer.lab.chaos.spy import Mishap
from kvpeer.lab.checks import PATIENCE_S, Breach, require, wait_for
from kvpeer.lab.namespaces import Network, Wire
from tiering import Layout, LoadResult, Reason
from transports.faults import Fault, Plan, Rule

SLOTS = 640
BLOCKS = 128  # Eight slices or more, and too few for their quarantine to hurry a fence.
A_PREFIX = range(1, BLOCKS)  # How many of them a load keeps if it fails half-way.

# A busy machine must not pass for a stalled peer, and no timeout may stand in for a message.
UNHURRIED: dict[str, object] = {
    "stall_timeout_s": 20,
    "load_timeout_s": 60,
    "peer_timeout_s": 60,
    "drain_timeout_s": 0.2,
}
SHORT_STALL_S = 1.5  # For scenarios about stalls that also need a healthy peer to keep up.

AT_ONCE_S = 5.0  # Far above a round trip, and far below those timeouts.
SLOTS_BACK_S = 15.0
TRIES = 3
MOST_LOG_LINES = 20
LOG_LINES_PER_S = 2


@dataclass
class Findings:
    """Where a scenario measures something more than once, these are its worst figures."""

    fallback_s: float | None = None  # From the fault, or the request, to the load's result.
    slots_back_s: float | None = None
    blocks_kept: int | None = None
    blocks_requested: int | None = None
    wrong: dict[bytes, int] = field(default_factory=dict)
    leaks: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    figures: dict[str, object] = field(default_factory=dict)

    def note_slots_back(self, since: float) -> float:
        took_s = time.monotonic() - since
        self.slots_back_s = max(took_s, self.slots_back_s or 0.0)
        return took_s


class Trial:
    def __init__(self, new_peer: Callable[[], Peer], path: str, seed: int) -> None:
        self.random = random.Random(seed)
        self.findings = Findings()
        self.peers: list[Peer] = []
        self.path = path  # "cma", "tcp" or "rdma".
        self.cleanup = ExitStack()  # Closed when the scenario is over.
        self._new_peer = new_peer
        self._started_at = time.monotonic()
        self._pairs: list[tuple[Peer, Peer]] = []

    # Setting up

    def node(
        self,
        layout: Layout = LAYOUT,
        slots: int = SLOTS,
        default_timeouts: bool = False,
        **settings: object,
    ) -> Peer:
        timeouts = {} if default_timeouts else UNHURRIED
        settings = timeouts | {"allow_cma": self.path == "cma"} | settings
        self.peers.append(peer := self._new_peer())
        return peer.start(layout, slots, settings)

    def pair(
        self, *, warm: bool = True, default_timeouts: bool = False, **settings: object
    ) -> tuple[Peer, Peer]:
        """A server and a client, who must be able to fetch from it when the scenario is over."""
        server, client = (self.node(LAYOUT, SLOTS, default_timeouts, **settings) for _ in range(2))
        self._pairs.append((server, client))
        if warm:
            self.path_works(server, client)
        return server, client

    @cached_property
    def network(self) -> Network:
        return self.cleanup.enter_context(Network(self.random.getrandbits(32)))

    def hosts(self, *wires: Wire) -> list[Peer]:
        """A process at the end of each wire, with no tier yet."""
        network, hosts = self.network, [Peer(HostedEngine) for _ in wires]
        self.peers += hosts
        for host, wire in zip(hosts, wires, strict=True):
            self.cleanup.callback(host.kill)
            host.ip = network.plug(host.child, wire)
        return hosts

    def restart(self, peer: Peer) -> Peer:
        """Kill it if it lives, and start another process at its address."""
        peer.kill()
        self.peers.remove(peer)  # It has descriptors for as long as it is referred to.
        self.peers.append(successor := self._new_peer())
        self._pairs = [
            (successor if server is peer else server, successor if client is peer else client)
            for server, client in self._pairs
        ]
        return successor.start(*peer.recipe)

    def prompt(self, *holders: Peer, blocks: int = BLOCKS) -> list[bytes]:
        name = self.random.getrandbits(64)
        keys = [b"%x %d" % (name, index) for index in range(blocks)]
        for holder in holders:
            require(holder.put(keys) == blocks, "a prompt did not fit its holder's pool")
        return keys

    # Faults

    def inject(self, peer: Peer, *rules: Rule, mishaps: dict[Mishap, int] | None = None) -> None:
        peer.inject(Plan(rules, self.random.getrandbits(32)), mishaps or {})

    def catch_midway(self, server: Peer, client: Peer, start: Callable[[], int]) -> int:
        """Start a load, let two slices through, and hold the rest until the server is healed."""
        for _ in range(TRIES):
            self.inject(server, Rule(Fault.STALL, skip=2))
            load = start()
            wait_for("the first block", partial(client.has_begun, load))
            if not client.has_result(load):
                wait_for("a write to be held", server.is_writing)
                return load
            # A loaded machine kept someone waiting past a short stall timeout.
            result = self.outcome(client, load).result
            require(result.reason is Reason.STALLED, f"a load ended before its fault: {result}")
            server.heal()
            self.fetch_works(server, client)
        raise Breach("every load stalled before its fault")

    def load_midway(self, server: Peer, client: Peer, blocks: int = BLOCKS) -> int:
        def start() -> int:
            return client.load(self.prompt(server, blocks=blocks), [server.address])

        return self.catch_midway(server, client, start)

    # Judging

    def outcome(self, client: Peer, load: int) -> CheckedLoad:
        wait_for("a load's result", lambda: client.has_result(load))
        outcome = client.finish(load)
        self.findings.wrong |= outcome.wrong
        usable = outcome.result.usable
        require(outcome.present >= usable, f"of {usable} usable blocks, {outcome.present} are here")
        return outcome

    def completes(self, client: Peer, load: int) -> LoadResult:
        result = self.outcome(client, load).result
        require(result.usable == result.requested, f"a load fell short: {result}")
        if self.findings.fallback_s is None:
            self._note_kept(result)
        return result

    def falls_back(
        self,
        client: Peer,
        load: int,
        *reasons: Reason,
        since: float | None = None,
        within_s: float = AT_ONCE_S,
        keeps: Collection[int] | None = None,
    ) -> LoadResult:
        """The load must end for one of `reasons`, with a prefix whose length is in `keeps`."""
        outcome, findings = self.outcome(client, load), self.findings
        result, took_s = outcome.result, max(0.0, outcome.ended_at - (since or outcome.started_at))
        if findings.fallback_s is None:
            findings.blocks_kept = None
        findings.fallback_s = max(took_s, findings.fallback_s or 0.0)
        self._note_kept(result)
        require(result.reason in reasons, f"expected {' or '.join(reasons)}, got {result}")
        require(took_s <= within_s, f"the result took {took_s:.2f} s, more than {within_s:g}")
        keeps = range(result.requested) if keeps is None else keeps
        require(result.usable in keeps, f"it kept {result.usable} blocks, which is not in {keeps}")
        return result

    def slots_come_back(self, peer: Peer, since: float | None = None) -> None:
        """Fill each slot with another prompt's block the moment that the tier lets go of it."""
        started_at = since or time.monotonic()
        left_s = SLOTS_BACK_S - (time.monotonic() - started_at)
        wait_for("slots to come back", lambda: peer.squat() == 0, round(left_s, 1))
        if since:
            self.findings.note_slots_back(since)

    def late_writes_are_harmless(self, server: Peer, client: Peer) -> None:
        """Let the server finish what it had begun, and compare all that the client holds."""
        if server.is_frozen:
            server.thaw()
        server.heal()
        wait_for("the server's writes to end", lambda: not server.is_writing())
        self.findings.wrong |= client.audit()

    def fetch_works(self, server: Peer, client: Peer) -> None:
        """It may take a few tries, since a peer that has just failed is skipped for a while."""
        server.vacate()
        client.vacate()
        keys = self.prompt(server, blocks=BLOCKS // 2)

        def is_loaded() -> bool:
            outcome = self.outcome(client, client.load(keys, [server.address]))
            return outcome.result.reason is Reason.COMPLETE

        wait_for("a fetch to work", is_loaded, 2 * PATIENCE_S)

    def path_works(self, server: Peer, client: Peer) -> None:
        """Another may carry the first loads, or those after a failure."""

        def is_taken() -> bool:
            self.fetch_works(server, client)
            return client.paths().get(server.address) == self.path

        wait_for(f"blocks to go by {self.path}", is_taken)

    def conclude(self) -> None:
        """What must hold after every scenario, once its faults stop."""
        peers = [peer for peer in self.peers if peer.is_open]
        for peer in peers:
            if peer.is_frozen:
                peer.thaw()
            peer.heal()
        wait_for("all writes to end", lambda: not any(peer.is_writing() for peer in peers))
        for peer in peers:
            self.findings.wrong |= peer.audit()
        for server, client in self._pairs:
            if server.is_open and client.is_open:
                self.fetch_works(server, client)
        for peer in peers:
            self.count_leaks(peer.leftovers)
            self.findings.problems += peer.breaches()
            most_lines = MOST_LOG_LINES + LOG_LINES_PER_S * (time.monotonic() - self._started_at)
            require(len(lines := peer.logged()) <= most_lines, f"a node logged {len(lines)} lines")

    def count_leaks(self, leftovers: Callable[[], dict[str, int]]) -> None:
        with suppress(Breach):
            wait_for("leftovers to go", lambda: not leftovers(), SLOTS_BACK_S)
            return
        self.findings.leaks.update(leftovers())

    def _note_kept(self, result: LoadResult) -> None:
        findings = self.findings
        if findings.blocks_kept is None or result.usable < findings.blocks_kept:
            findings.blocks_kept, findings.blocks_requested = result.usable, result.requested
