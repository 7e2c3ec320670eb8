"""Wrong bytes, wrong slots, and messages that should be ignored."""

from collections.abc import Collection

from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.scenario import BOTH_PATHS, Table
from kvpeer.lab.chaos.trial import A_PREFIX, BLOCKS, SLOTS, Trial
from kvpeer.lab.checks import require, wait_for
from tiering import Reason
from transports.faults import Fault, Rule

table = Table()

A_SLICE = range(1, BLOCKS // 8 + 1)


@table.add(
    BOTH_PATHS,
    {
        "flipped-bit": (Fault.FLIP_BIT, [1]),
        "swapped-blocks": (Fault.SWAP_BLOCKS, [2]),
        "never-written": (Fault.SKIP_WRITE, A_SLICE),
    },
)
def corrupt(trial: Trial, case: tuple[Fault, Collection[int]]) -> None:
    """A write ends well, but with the wrong bytes. Only the bad blocks are refused."""
    fault, spoiled = case
    server, client = trial.pair()
    trial.inject(server, Rule(fault, skip=2, times=1))
    load = client.load(trial.prompt(server), [server.address])
    result = trial.falls_back(client, load, Reason.CORRUPT, keeps=A_PREFIX)
    require(BLOCKS - result.fetched in spoiled, f"{BLOCKS - result.fetched} blocks were refused")


@table.add()
def hold_expires(trial: Trial) -> None:
    """On vLLM's wire, which has no checksums, a fetch comes after its lookup's slots are reused."""
    server = trial.node(hold_timeout_s=0.2, handoff_timeout_s=0.2)
    client = trial.node(stock_peers=True)
    for peer in (server, client):
        peer.override("connect", {"kvpeer": None})
    client.withhold("fetch")
    load = client.load(trial.prompt(server), [server.address])
    # A stock peer acknowledges at once. Two nodes that pose as one would each wait for the other.
    wait_for("the server's greeting", lambda: server.said("connect"))
    server.say(client.address, {"type": "connect_ack", "peer_id": server.address})
    wait_for("the lookup's answer", lambda: client.said("fetch"))
    trial.slots_come_back(server)
    client.heal()
    trial.falls_back(client, load, Reason.MISS, Reason.TIMEOUT, keeps=[0])
    require(not client.nonzero_bytes(), "the server wrote something")


@table.add(
    cases={
        "outside": [0, 1, SLOTS + 1],
        "overflowing": [0, 1, 2**32 + 3],
        "negative": [0, 1, -1],
        "repeated": [0, 1, 1],
        "too-few": [0, 1],
    }
)
def bad_slots(trial: Trial, case: list[int]) -> None:
    """A client names slots that cannot be right. It is refused, and nothing is written."""
    server, client = trial.pair(warm=False)
    posted = server.writes_posted()
    client.override("fetch", {"block_indexes": case})
    load = client.load(trial.prompt(server, blocks=3), [server.address])
    trial.falls_back(client, load, Reason.DENIED, keeps=[0])
    require(server.writes_posted() == posted and not client.nonzero_bytes(), "the server wrote")


@table.add()
def duplicated_messages(trial: Trial) -> None:
    """Every message comes twice, from the handshake on. Every load completes."""
    server, client = trial.pair(warm=False)
    for delay_s in (0, 0.002, 0.02):
        for peer in (server, client):
            trial.inject(peer, Rule(Fault.DUPLICATE, delay_s=delay_s))
        trial.completes(client, client.load(trial.prompt(server), [server.address]))


@table.add()
def stale_messages(trial: Trial) -> None:
    """Both sides say everything again: in one session, after a reconnect, after a restart."""
    server, client = trial.pair()
    keys = trial.prompt(server)
    trial.completes(client, client.load(keys, [server.address]))
    trial.slots_come_back(client)  # The old fetches now name other prompts' slots.

    def meet(server: Peer) -> None:
        wait_for("an answer", lambda: all(client.lookup(keys, server.address).hits))

    def replay_is_ignored(server: Peer) -> None:
        meet(server)
        posted = server.writes_posted()
        server.replay()
        client.replay()
        meet(server)  # Messages arrive in order, so the old ones have been read by now.
        meet(server)
        trial.late_writes_are_harmless(server, client)
        require(server.writes_posted() == posted, "an old fetch was served again")

    replay_is_ignored(server)
    trial.inject(client, Rule(Fault.DROP_LINK, times=1))
    replay_is_ignored(server)
    server = trial.restart(server)
    server.put(keys)
    replay_is_ignored(server)
