"""Writes that fail to start, fail to end, or crawl."""

from kvpeer.lab.chaos.scenario import BOTH_PATHS, Table
from kvpeer.lab.chaos.spy import Mishap
from kvpeer.lab.chaos.trial import A_PREFIX, AT_ONCE_S, SHORT_STALL_S, Trial
from kvpeer.lab.checks import require
from tiering import Reason
from transports.faults import Fault, Rule

table = Table()

FOR_EVER = 1 << 30


@table.add(
    ("cma",),
    {
        "with-handle": {Mishap.POST_RAISES: 1},
        "error-status": {Mishap.POST_RETURNS_ERROR: 1},
        "release-too": {Mishap.POST_RAISES: 1, Mishap.RELEASE_RAISES: FOR_EVER},
    },
)
def nixl_submit_fails(trial: Trial, case: dict[Mishap, int]) -> None:
    """NIXL fails a submission. The client hears at once, and the session lives."""
    server, client = trial.pair()
    greetings = len(client.said("connect"))
    trial.inject(server, mishaps=case)
    load = client.load(trial.prompt(server), [server.address])
    trial.falls_back(client, load, Reason.TRANSFER_FAILED)
    trial.slots_come_back(server)
    require(set(server.fired()) == set(case), f"not every fault fired: {server.fired()}")
    server.heal()
    trial.fetch_works(server, client)
    require(len(client.said("connect")) == greetings, "the session did not survive")


@table.add(("cma",))
def nixl_refuses(trial: Trial) -> None:
    """NIXL cannot begin a write. The load completes over TCP, and later ones go back to NIXL."""
    server, client = trial.pair()
    trial.inject(server, mishaps={Mishap.PREPARE_RAISES: FOR_EVER})
    trial.completes(client, client.load(trial.prompt(server), [server.address]))
    require(client.paths() == {server.address: "tcp"}, f"the load took {client.paths()}")
    server.heal()
    trial.path_works(server, client)


@table.add(
    BOTH_PATHS,
    {
        "refused": Fault.REFUSE,
        "broken": Fault.BREAK,
        "raises-before": Fault.RAISE_BEFORE_SUBMIT,
        "raises-after": Fault.RAISE_AFTER_SUBMIT,
    },
)
def submit_fails(trial: Trial, case: Fault) -> None:
    """The transport fails a write, or raises from `submit`. The client keeps the prefix."""
    server, client = trial.pair()
    trial.inject(server, Rule(case, skip=2, times=1))
    load = client.load(trial.prompt(server), [server.address])
    trial.falls_back(client, load, Reason.TRANSFER_FAILED, keeps=A_PREFIX)
    trial.slots_come_back(client)


@table.add(BOTH_PATHS)
def submit_fails_after_seal(trial: Trial) -> None:
    """Every submission fails, in a round whose producer has finished. It is ended once."""
    producer, consumer = trial.pair()
    remote = producer.offer("sealed", keys := trial.prompt())
    producer.seal("sealed")
    trial.inject(producer, Rule(Fault.REFUSE))
    trial.falls_back(consumer, consumer.claim(remote, keys), Reason.TRANSFER_FAILED, keeps=[0])
    trial.slots_come_back(producer)


@table.add(BOTH_PATHS)
def poll_raises_once(trial: Trial) -> None:
    """The transport's `poll` raises once. The load completes."""
    server, client = trial.pair()
    trial.inject(server, Rule(Fault.RAISE_ON_POLL, times=1))
    trial.completes(client, client.load(trial.prompt(server), [server.address]))
    require(server.fired(), "no poll raised")


@table.add(BOTH_PATHS)
def poll_raises_for_ever(trial: Trial) -> None:
    """No write is known to end. The client recomputes, and the server keeps its blocks pinned."""
    server, client = trial.pair(stall_timeout_s=0.75)
    trial.inject(server, Rule(Fault.RAISE_ON_POLL))
    load = client.load(trial.prompt(server), [server.address])
    trial.falls_back(client, load, Reason.STALLED, keeps=[0])
    trial.slots_come_back(client)
    require(server.squat(), "the server unpinned blocks that it may still be sending")


@table.add(BOTH_PATHS)
def slice_fails_among_live_ones(trial: Trial) -> None:
    """One slice fails while later ones are still to land. Their slots are not misused."""
    server, client = trial.pair(drain_timeout_s=60)
    trial.inject(server, Rule(Fault.REFUSE, skip=1, times=1), Rule(Fault.STALL, skip=2))
    load = client.load(trial.prompt(server), [server.address])
    trial.falls_back(client, load, Reason.TRANSFER_FAILED, keeps=A_PREFIX)
    kept, pinned = client.squat(), server.squat()
    trial.late_writes_are_harmless(server, client)
    require(pinned, "the server unpinned blocks that it had yet to send")
    require(kept or trial.path == "tcp", "the client freed slots that its window still exposed")


@table.add(BOTH_PATHS)
def data_never_moves(trial: Trial) -> None:
    """Control is healthy, but writes stop. That is a stall."""
    server, client = trial.pair(stall_timeout_s=SHORT_STALL_S)
    trial.falls_back(client, trial.load_midway(server, client), Reason.STALLED, keeps=A_PREFIX)
    trial.slots_come_back(client)
    trial.slots_come_back(server)


@table.add()
def data_moves_slowly(trial: Trial) -> None:
    """A load lasts longer than the stall timeout, but keeps moving. That is no stall."""
    server, client = trial.pair(warm=False, stall_timeout_s=SHORT_STALL_S)
    trial.inject(server, Rule(Fault.THROTTLE, bytes_per_s=3 << 20))
    result = trial.completes(client, client.load(trial.prompt(server), [server.address]))
    require(result.seconds > SHORT_STALL_S, "the link was not slow")


@table.add()
def data_loses_to_recomputing(trial: Trial) -> None:
    """A link is far slower than prefill. The load is cut short, and keeps what it has."""
    server, client = trial.node(), trial.node(stall_timeout_s=3, prefill_tokens_per_s=16_000)
    trial.inject(server, Rule(Fault.THROTTLE, bytes_per_s=1 << 20))
    load = client.load(trial.prompt(server), [server.address])
    trial.falls_back(client, load, Reason.TOO_SLOW, keeps=A_PREFIX)


@table.add(cases={stage: stage for stage in ("handshake", "lookup", "fetch", "slices")})
def goes_silent(trial: Trial, case: str) -> None:
    """A server takes the connection, then says no more. Loads from others are unaffected."""
    server, client = trial.pair(warm=case != "handshake", stall_timeout_s=SHORT_STALL_S)
    healthy = trial.node()
    keys, other_keys = trial.prompt(server), trial.prompt(healthy)
    if case == "slices":
        load = trial.load_midway(server, client)
        trial.inject(server, Rule(Fault.DROP), Rule(Fault.STALL))
    else:
        trial.inject(server, Rule(Fault.DROP))
        # Given two peers, a client looks the blocks up before it fetches them.
        load = client.load(keys, [server.address, healthy.address][: 2 if case == "lookup" else 1])
    trial.completes(client, client.load(other_keys, [healthy.address]))
    keeps = A_PREFIX if case == "slices" else [0]
    trial.falls_back(client, load, Reason.STALLED, within_s=SHORT_STALL_S + AT_ONCE_S, keeps=keeps)
