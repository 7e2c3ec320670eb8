"""Peers that come, go, dawdle or do not match."""

import socket
import time
from dataclasses import replace
from functools import partial

from kvpeer.lab.chaos.blocks import BLOCK_BYTES
from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.scenario import BOTH_PATHS, Table
from kvpeer.lab.chaos.spy import Mishap
from kvpeer.lab.chaos.trial import BLOCKS, SHORT_STALL_S, Trial
from kvpeer.lab.chaos.usage import Usage
from kvpeer.lab.checks import require, wait_for
from tiering import Layout, Reason
from transports.faults import Fault, Rule

table = Table()


def require_one_session(peer: Peer, other: Peer) -> None:
    sessions = peer.sessions()
    require(sessions == {other.address: "ready"}, f"expected one healthy session: {sessions}")


@table.add()
def dropped_and_wanted_again(trial: Trial) -> None:
    """A client with room for one peer keeps dropping one for another. No request is lost."""
    servers, client = [trial.node(), trial.node()], trial.node(max_peers=1)
    for server in servers * 10:
        trial.completes(client, client.load(trial.prompt(server, blocks=4), [server.address]))


@table.add()
def link_breaks_under_a_request(trial: Trial) -> None:
    """The connection breaks as a fetch is sent. The client dials again, and the load completes."""
    server, client = trial.pair()
    for _ in range(5):
        trial.inject(client, Rule(Fault.DROP_LINK, times=1, message_type="fetch"))
        trial.completes(client, client.load(trial.prompt(server, blocks=4), [server.address]))
    require(client.fired()[Fault.DROP_LINK] == 5, "the link did not break")
    require_one_session(client, server)


@table.add()
def both_dial_at_once(trial: Trial) -> None:
    """Two strangers load from each other in the same instant. They end up with one session."""
    one, other = trial.pair(warm=False)
    for _ in range(4):
        for peer in (one, other):
            peer.stop()
            peer.start(*peer.recipe)
        wanted = {one: trial.prompt(other), other: trial.prompt(one)}
        at = time.monotonic() + 0.02
        one.child.begin("load", wanted[one], [other.address], at)
        trial.completes(other, other.load(wanted[other], [one.address], at))
        trial.completes(one, one.child.finish())
        require_one_session(one, other)
        require_one_session(other, one)


@table.add()
def connection_refused(trial: Trial) -> None:
    """Nothing listens at the address. Each of fifty loads ends at once, and frees its sockets."""
    client = trial.node()
    before = client.usage()
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for _ in range(50):
            load = client.load(trial.prompt(), [f"127.0.0.1:{deaf.getsockname()[1]}"])
            trial.falls_back(client, load, Reason.UNREACHABLE, keeps=[0])
    allowed = Usage(memory_mib=16, mappings=32, descriptors=0, threads=0)
    trial.count_leaks(partial(client.growth, before, allowed))


@table.add()
def engine_holds_its_lock(trial: Trial) -> None:
    """The server's engine answers after two stall timeouts. Busy is not dead."""
    server, client = trial.pair(stall_timeout_s=SHORT_STALL_S)
    server.hold_lock(2 * SHORT_STALL_S)
    result = trial.completes(client, client.load(trial.prompt(server), [server.address]))
    require(result.seconds > SHORT_STALL_S, "the engine was not busy")
    require_one_session(client, server)


@table.add()
def loads_queue_up(trial: Trial) -> None:
    """32 loads share a slow link for two stall timeouts. None of them stalls."""
    server, client = trial.pair(warm=False, stall_timeout_s=SHORT_STALL_S)
    prompts = [trial.prompt(server, blocks=16) for _ in range(32)]
    rate = 32 * 16 * BLOCK_BYTES / (2 * SHORT_STALL_S)
    trial.inject(server, Rule(Fault.THROTTLE, bytes_per_s=rate))
    for load in [client.load(keys, [server.address]) for keys in prompts]:
        trial.completes(client, load)
    require_one_session(client, server)


@table.add()
def failed_peer_is_tried_again(trial: Trial) -> None:
    """A server fails twice and heals. Loads that it could not serve do not use up its retry."""
    server = trial.node()
    client = trial.node(peers=[server.address])
    trial.inject(server, Rule(Fault.REFUSE))
    for _ in range(2):
        trial.falls_back(client, client.load(trial.prompt(server)), Reason.TRANSFER_FAILED)
    server.heal()

    def is_asked() -> bool:
        return trial.outcome(client, client.load(trial.prompt())).result.reason is Reason.MISS

    wait_for("the server to be asked again", is_asked)
    trial.completes(client, client.load(trial.prompt(server)))


@table.add(BOTH_PATHS)
def half_the_fleet_is_replaced(trial: Trial) -> None:
    """Two of four servers are killed and restarted under load. The client recovers by itself."""
    servers = [trial.node() for _ in range(4)]
    prompts = [trial.prompt(server) for server in servers]
    client = trial.node(slots=2 * BLOCKS, peers=[server.address for server in servers])
    client.start_traffic(prompts, trial.random.getrandbits(32), 0)
    for server in servers:
        wait_for("every server to be used", partial(server.said, "slice_done"))
    for server in servers[:2]:
        server.kill()
    for server, keys in zip(servers[:2], prompts, strict=False):
        successor = trial.restart(server)
        successor.put(keys)
        wait_for("a successor to be used", partial(successor.said, "slice_done"))
    trial.findings.wrong |= client.stop_traffic().wrong
    trial.slots_come_back(client)
    client.vacate()
    for keys in prompts:
        trial.completes(client, client.load(keys))


@table.add(BOTH_PATHS, {"killed": True, "frozen": False})
def one_of_two_holders(trial: Trial, case: bool) -> None:
    """One of two holders stops mid-write. The other finishes the load."""
    doomed, other = trial.node(), trial.node()
    client = trial.node(stall_timeout_s=20 if case else SHORT_STALL_S)
    for holder in (doomed, other):
        trial.fetch_works(holder, client)
    keys = trial.prompt(doomed, other, blocks=2 * BLOCKS)
    trial.inject(doomed, Rule(Fault.STALL))
    other.hold_lock(0.05)  # Or it might finish the load before the first has answered.
    load = client.load(keys, [doomed.address, other.address])
    wait_for("the first holder to get a share", doomed.fired)
    doomed.freeze_in_write(Mishap.FREEZE_BEFORE_POST)
    if case:
        doomed.kill()
    trial.completes(client, load)
    trial.slots_come_back(client)


@table.add()
def mismatched_peer(trial: Trial) -> None:
    """Block size, dtype, model, layout or hash seed differ. The miss names both values."""
    fields = {"dtype": "float16", "model": "small", "layout": "token-major"}
    ours = Layout(BLOCK_BYTES, hash_seed="seed-1", fields=fields)
    server, client = trial.node(), trial.node()
    for name, our_value, their_value, theirs in [
        ("block_bytes", BLOCK_BYTES, 4096, replace(ours, block_bytes=4096)),
        ("hash_seed", "seed-1", "seed-2", replace(ours, hash_seed="seed-2")),
        *((f, v, "other", replace(ours, fields=fields | {f: "other"})) for f, v in fields.items()),
    ]:
        for peer, layout in ((server, theirs), (client, ours)):
            peer.stop()
            peer.start(layout, 8, {"allow_cma": False, "stall_timeout_s": 20})
        keys = trial.prompt(server, blocks=4)
        for _ in range(3):
            load = client.load(keys, [server.address])
            detail = trial.falls_back(client, load, Reason.MISS, keeps=[0]).detail
            words = (name, str(our_value), str(their_value))
            require(all(word in detail for word in words), f"{detail!r} lacks one of {words}")
        lines = [line for line in client.logged() if line.startswith("a peer lacks a model")]
        require(len(lines) == 1, f"the difference was logged {len(lines)} times")


@table.add()
def wildcard_address(trial: Trial) -> None:
    """A node is told to listen on a wildcard address. Start-up names the setting to give."""
    node = trial.node()
    for listen in ("0.0.0.0:0", "[::]:0"):
        complaint = node.complaint_about({"listen": listen})
        require("advertise" in complaint, f"listening on {listen} gave {complaint!r}")
