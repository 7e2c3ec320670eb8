"""Healthy peers in bad surroundings. Loads must work, and a frozen peer must still be noticed.

Each node has a network namespace of its own, on a switch that leads nowhere else. Settings are the
defaults, with UCX_NET_DEVICES unset, except that CMA is off, as it is between hosts. The nodes are
restarted as the loads go on, so first loads are among them. Each scenario then plays again with the
policy on, at a prefill rate that its link beats.

    Scenario        Surroundings                                 Loads: defaults, policy
    shared-uplink   8 clients share the server's 100 Mbit/s.     24 and 16, of 3 x 2 MiB
    distant-server  The server is 30 ms away, each way.          120 and 104, of 1 MiB
    lossy-link      1% of packets are lost, each way.            120 and 104, of 512 KiB
    dead-interface  Each host has a docker0 that leads nowhere.  The same
    starved-hosts   8 CPU-bound processes run beside the nodes.  The same

To pass, under 1 load in 100 may fail. The server is then frozen, and a client in mid-load and a new
one must both have their result within 1.5 s. The figures of each play have `loads`, `failed` and
`frozen_noticed_s`.
"""

import os
import time
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median

from kvpeer.child import Child
from kvpeer.lab.chaos.blocks import BLOCK_BYTES
from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.scenario import Table
from kvpeer.lab.chaos.trial import Trial
from kvpeer.lab.checks import require
from kvpeer.lab.namespaces import SUBNET, Wire
from tiering import Layout, LoadResult, Reason

table = Table(needs_hosts=True)

MOST_FAILED_SHARE = 0.01
FROZEN_NOTICED_S = 1.5  # The aim is 1 s. This allows for a loaded machine.
# A small model on a CPU. A GPU recomputes faster than most of these links can deliver.
TOKEN_BYTES, POLICY = 8 << 10, {"prefill_tokens_per_s": 25}
BURNERS = 8


@dataclass(frozen=True)
class Work:
    """In each round, every client loads so many new prompts, all at once."""

    prompts: int = 2
    block_bytes: int = BLOCK_BYTES
    blocks: int = 8
    long_blocks: int = 48  # Three slices or more, for the load that is frozen half-way.
    # The rounds in each life of the nodes, whose first loads find no session and no connection.
    lives: tuple[int, ...] = (5, 5, 5)
    lives_with_policy: tuple[int, ...] = (13,)


@table.add()
def shared_uplink(trial: Trial) -> None:
    """Eight clients each load 3 blocks of 2 MiB at once, over one uplink of 100 Mbit/s."""
    work = Work(1, 2 << 20, blocks=3, long_blocks=3, lives=(3,), lives_with_policy=(2,))
    play(trial, trial.hosts(Wire(uplink_mbit=100), *[Wire()] * 8), work)


@table.add()
def distant_server(trial: Trial) -> None:
    """The server is 30 ms away. Some loads are the first between two new nodes."""
    play(trial, trial.hosts(Wire(delay_s=0.03), *[Wire()] * 4), Work(blocks=16))


@table.add()
def lossy_link(trial: Trial) -> None:
    """The server's link loses 1% of its packets, each way."""
    play(trial, trial.hosts(Wire(loss=0.01), *[Wire()] * 4), Work())
    packets, lost = trial.network.packets()
    trial.findings.figures["packets"] = {"sent": packets, "lost": lost}
    require(lost > packets / 200, f"the link lost only {lost} of {packets} packets")


@table.add()
def dead_interface(trial: Trial) -> None:
    """Each host has a second interface that leads nowhere, and UCX_NET_DEVICES is unset."""
    hosts = trial.hosts(*[Wire()] * 5)
    for number, host in enumerate(hosts, 1):
        host.call("add_dead_interface", f"172.17.0.{number}")
    play(trial, hosts, Work())


@table.add()
def starved_hosts(trial: Trial) -> None:
    """Eight CPU-bound processes run beside the nodes."""
    hosts = trial.hosts(*[Wire()] * 5)
    burners = [trial.cleanup.enter_context(Child(_Burner)) for _ in range(BURNERS)]
    for burner in burners:
        burner.call("is_ready")
    for burner in burners:
        burner.begin("burn", os.getpid())
    play(trial, hosts, Work())
    for burner in burners:
        burner.kill()


class _Burner:
    def is_ready(self) -> bool:
        return True

    def burn(self, parent: int) -> None:
        while os.getppid() == parent:
            sum(range(100_000))


def play(trial: Trial, hosts: list[Peer], work: Work) -> None:
    server, *clients = hosts
    for name, settings, lives in [
        ("defaults", {}, work.lives),
        ("policy", POLICY, work.lives_with_policy),
    ]:
        results: list[LoadResult] = []
        for rounds in lives:
            start_afresh(trial, hosts, work, settings)
            for _ in range(rounds):
                results += load_at_once(trial, server, clients, work)
        failed = [result for result in results if result.reason is not Reason.COMPLETE]
        trial.findings.figures[name] = figures = {
            "loads": len(results),
            "failed": len(failed),
            "reasons": Counter(result.reason.value for result in failed),
            "median_load_s": round(median(result.seconds for result in results), 3),
            "slowest_load_s": round(max(result.seconds for result in results), 3),
        }
        problem = f"with {name}, {len(failed)} of {len(results)} loads failed, such as {failed[:3]}"
        require(len(failed) < MOST_FAILED_SHARE * len(results), problem)
        start_afresh(trial, clients[-1:], work, settings)
        figures["frozen_noticed_s"] = time_to_notice(trial, server, clients[0], clients[-1], work)


def start_afresh(
    trial: Trial, hosts: list[Peer], work: Work, settings: Mapping[str, object]
) -> None:
    layout = Layout(work.block_bytes, fields={"block_tokens": str(work.block_bytes // TOKEN_BYTES)})
    slots = 2 * work.long_blocks

    def restart(host: Peer) -> None:
        if host.is_open:
            trial.findings.problems.extend(host.breaches())
            host.stop()
        # CMA would reach across namespaces, as it does not across hosts.
        where = {"listen": f"{host.ip}:0", "allow": [SUBNET], "allow_cma": False}
        host.start(layout, slots, {**where, **settings})

    with ThreadPoolExecutor(len(hosts)) as threads:
        list(threads.map(restart, hosts))


def load_at_once(trial: Trial, server: Peer, clients: list[Peer], work: Work) -> list[LoadResult]:
    prompts = [trial.prompt(server, blocks=work.blocks) for _ in range(work.prompts)]
    loads = [(peer, peer.load(keys, [server.address])) for keys in prompts for peer in clients]
    return [trial.outcome(client, load).result for client, load in loads]


def time_to_notice(trial: Trial, server: Peer, client: Peer, stranger: Peer, work: Work) -> float:
    """Freeze the server in the middle of one client's load, and before another's first."""
    under_way = trial.load_midway(server, client, work.long_blocks)
    server.freeze()
    frozen_at = time.monotonic()
    first = stranger.load(trial.prompt(blocks=work.blocks), [server.address])
    for peer, load in [(client, under_way), (stranger, first)]:
        trial.falls_back(peer, load, Reason.STALLED, since=frozen_at, within_s=FROZEN_NOTICED_S)
    ended_at = max(client.finish(under_way).ended_at, stranger.finish(first).ended_at)
    trial.late_writes_are_harmless(server, client)
    return round(ended_at - frozen_at, 3)
