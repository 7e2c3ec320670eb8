"""Writes that land after their load is over, when the slots may belong to another prompt."""

import time
from functools import partial

from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.scenario import BOTH_PATHS, Table
from kvpeer.lab.chaos.spy import Mishap
from kvpeer.lab.chaos.trial import A_PREFIX, AT_ONCE_S, BLOCKS, Trial
from kvpeer.lab.chaos.usage import Usage
from kvpeer.lab.checks import Breach, require, wait_for
from tiering import Reason
from transports.faults import Fault, Rule

table = Table()

MANY_BLOCKS = 4 * BLOCKS  # So much of the pool that its quarantine is fenced early.
FROZEN_REPORTED_S = 3.0  # The aim is 1 s. This allows for a loaded machine.
FENCES = 100
# A server that wakes sees the closed connection before it writes about one time in four, and then
# no late write puts the fence to the test. That happens this often in a row once in a million.
RESETS = 10


def freeze_mid_write(trial: Trial, server: Peer, client: Peer) -> int:
    load = trial.load_midway(server, client)
    server.freeze_in_write(Mishap.FREEZE_BEFORE_POST)
    return load


@table.add(BOTH_PATHS)
def frozen_server(trial: Trial) -> None:
    """With default settings, a server freezes mid-write until the client has reused the slots."""
    server, client = trial.pair(default_timeouts=True)
    for blocks, moment in [
        (BLOCKS, Mishap.FREEZE_BEFORE_POST),
        (MANY_BLOCKS, Mishap.FREEZE_AFTER_POST),
        (MANY_BLOCKS, Mishap.FREEZE_BEFORE_POST),
    ]:
        load = trial.load_midway(server, client, blocks)
        server.freeze_in_write(moment)
        frozen_at, prefix = time.monotonic(), range(1, blocks)
        trial.falls_back(
            client, load, Reason.STALLED, since=frozen_at, within_s=FROZEN_REPORTED_S, keeps=prefix
        )
        trial.slots_come_back(client, since=frozen_at)
        trial.late_writes_are_harmless(server, client)
        trial.fetch_works(server, client)


@table.add(BOTH_PATHS)
def frozen_server_resumes_early(trial: Trial) -> None:
    """A server resumes before any fence, so only the quarantine keeps its writes harmless."""
    server, client = trial.pair(drain_timeout_s=60)
    load, frozen_at = freeze_mid_write(trial, server, client), time.monotonic()
    client.cancel(load)
    trial.falls_back(client, load, Reason.CANCELLED, since=frozen_at, keeps=A_PREFIX)
    client.squat()
    trial.late_writes_are_harmless(server, client)
    trial.slots_come_back(client, since=frozen_at)


@table.add(BOTH_PATHS)
def frozen_at_random(trial: Trial) -> None:
    """Ten times over, a server freezes at a random moment of a load that runs at full speed."""
    server, client = trial.pair(drain_timeout_s=0.05)
    span_s, interrupted = 0.02, 0  # The span shrinks until freezes fall inside loads.
    for _ in range(200):
        load = client.load(trial.prompt(server, blocks=MANY_BLOCKS), [server.address])
        time.sleep(trial.random.uniform(0, span_s))
        server.freeze()
        client.cancel(load)
        if trial.outcome(client, load).result.reason is Reason.COMPLETE:
            span_s /= 2
        else:
            interrupted += 1
        trial.slots_come_back(client)
        trial.late_writes_are_harmless(server, client)
        trial.fetch_works(server, client)
        if interrupted == 10:
            return
    raise Breach(f"only {interrupted} freezes fell inside a load")


@table.add(BOTH_PATHS)
def fence_spares_healthy_loads(trial: Trial) -> None:
    """A frozen server is fenced while another is half-way through a load, which completes."""
    frozen, client = trial.pair()
    healthy = trial.node()
    spared = trial.load_midway(healthy, client)
    client.cancel(doomed := freeze_mid_write(trial, frozen, client))
    wait_for("the fence", lambda: client.is_retired(doomed))
    healthy.heal()
    trial.completes(client, spared)
    trial.outcome(client, doomed)
    trial.slots_come_back(client)
    trial.late_writes_are_harmless(frozen, client)


@table.add(BOTH_PATHS)
def killed_server(trial: Trial) -> None:
    """A server dies mid-write. The client keeps the prefix, and picks up its successor."""
    server, client = trial.pair()
    load = trial.load_midway(server, client)
    server.freeze_in_write(Mishap.FREEZE_AFTER_POST)
    killed_at = time.monotonic()
    server.kill()
    trial.falls_back(client, load, Reason.UNREACHABLE, since=killed_at, keeps=A_PREFIX)
    trial.slots_come_back(client, since=killed_at)
    trial.restart(server)


@table.add(BOTH_PATHS, {"before-fence": False, "after-fence": True})
def control_link_drops(trial: Trial, case: bool) -> None:
    """The control link breaks mid-load, and the server's writes land all the same."""
    server, client = trial.node(drain_timeout_s=60), trial.node(drain_timeout_s=0.2 if case else 60)
    load = trial.load_midway(server, client)
    trial.inject(client, Rule(Fault.DROP_LINK, times=1))
    cut_at = time.monotonic()
    client.cancel(load)  # The link breaks under the abort.
    trial.falls_back(client, load, Reason.CANCELLED, since=cut_at, keeps=A_PREFIX)
    wait_for("the link to break", client.fired)
    if case:
        trial.slots_come_back(client)
    client.squat()
    trial.late_writes_are_harmless(server, client)
    client.clear()  # Nothing but a fence can end this quarantine, and a reset asks for one.
    trial.fetch_works(server, client)


@table.add(
    BOTH_PATHS,
    {
        "broken": (Fault.LATE_BROKEN, Reason.TRANSFER_FAILED),
        "done": (Fault.LATE_DONE, Reason.CORRUPT),
    },
)
def write_lands_late(trial: Trial, case: tuple[Fault, Reason]) -> None:
    """A write is reported broken or done, and its bytes arrive two seconds later."""
    fault, reason = case
    server, client = trial.pair()
    trial.inject(server, Rule(fault, skip=2, times=1, delay_s=2))
    load = client.load(trial.prompt(server), [server.address])
    trial.falls_back(client, load, reason, keeps=A_PREFIX)
    trial.slots_come_back(client)
    trial.late_writes_are_harmless(server, client)


@table.add(BOTH_PATHS)
def client_resets(trial: Trial) -> None:
    """Ten times, a client resets while a frozen server is mid-write, and gets every slot back."""
    server, client = trial.pair(drain_timeout_s=60)
    for _ in range(RESETS):
        load = freeze_mid_write(trial, server, client)
        reset_at = time.monotonic()
        client.clear()
        took_s = trial.findings.note_slots_back(reset_at)
        require(took_s < AT_ONCE_S, f"the reset took {took_s:.1f} s")
        require(client.finish(load).result.reason is Reason.CANCELLED, "the load was not cancelled")
        require(client.squat() == 0, "the reset left slots in use")
        trial.late_writes_are_harmless(server, client)
        trial.fetch_works(server, client)


@table.add(BOTH_PATHS)
def client_shuts_down(trial: Trial) -> None:
    """A client closes its tier while a frozen server is mid-write. Its memory is left alone."""
    server, client = trial.pair(drain_timeout_s=60)
    load = freeze_mid_write(trial, server, client)
    closed_at = time.monotonic()
    client.stop()
    took_s = trial.findings.note_slots_back(closed_at)
    require(took_s < AT_ONCE_S, f"closing took {took_s:.1f} s")
    require(client.has_result(load), "the load got no result")
    server.thaw()
    wait_for("the server's writes to end", lambda: not server.is_writing())
    if landed := client.nonzero_bytes():
        trial.findings.wrong[b"after closing"] = landed


@table.add(BOTH_PATHS, {"waits": False, "resets": True})
def frozen_client(trial: Trial, case: bool) -> None:
    """A client freezes mid-write. The server gets its pins back, and reuses the slots."""
    # Checksums are off, so that they cannot hide a block that was sent from a reused slot.
    server, client = trial.pair(default_timeouts=True, verify=False)
    load = trial.load_midway(server, client, MANY_BLOCKS)
    client.freeze()
    frozen_at = time.monotonic()
    server.heal()
    if case:
        server.clear()
        require(server.squat() == 0, "the reset left blocks pinned")
    trial.slots_come_back(server, since=frozen_at)
    client.thaw()
    trial.findings.blocks_kept = trial.outcome(client, load).result.usable
    trial.findings.blocks_requested = MANY_BLOCKS


@table.add(BOTH_PATHS)
def hundred_fences(trial: Trial) -> None:
    """A hundred fences leave memory, mappings, descriptors and threads bounded on both sides."""
    server, client = trial.pair(drain_timeout_s=0.001)

    def fence(times: int) -> None:
        goal = client.agents_opened() + times  # Each fence replaces the client's NIXL agent.
        for _ in range(times):
            keys = trial.prompt(server, blocks=8)
            trial.inject(server, Rule(Fault.BREAK, times=1))
            trial.outcome(client, load := client.load(keys, [server.address]))
            wait_for("the fence", partial(client.is_retired, load))
            trial.completes(client, client.load(keys, [server.address]))
        is_fenced = trial.path == "tcp" or client.agents_opened() >= goal
        require(is_fenced, "a broken write was not fenced")

    fence(3)
    before = {"server": (server, server.usage()), "client": (client, client.usage())}
    fence(FENCES)
    # An old window's addresses stay reserved, which may take one mapping.
    allowed = Usage(memory_mib=32, mappings=FENCES + 50, descriptors=24, threads=4)
    for role, (peer, usage) in before.items():
        trial.count_leaks(partial(peer.growth, usage, allowed))
        trial.findings.figures[role] = {"before": usage._asdict(), "after": peer.usage()._asdict()}
