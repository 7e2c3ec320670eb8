import itertools
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch.distributed as dist

from tests.support.waiting import wait_until
from tests.transports import gloo_peer
from tests.transports.gloo_peer import BLOCK_LEN, blocks_of, endpoint_of
from transports import Outcome, Write
from transports.distributed import DistributedTransport
from transports.ordered import Receive

HEALTHY, KILLED, FROZEN = 1, 2, 3


class RankZero:
    def __init__(self, group, peers):
        self.peers = peers
        self.blocks = blocks_of(0)
        self.transport = DistributedTransport(
            memoryview(self.blocks), BLOCK_LEN, group, timeout_s=2
        )
        assert self.transport.start(lambda: None) == endpoint_of(0)
        self.ids, self.endings = itertools.count(), {}

    def ask(self, rank, sources):
        print(sources, file=self.peers[rank].stdin, flush=True)

    def receive(self, rank, count, slots):
        self.transport.receive(Receive(number := next(self.ids), endpoint_of(rank), count, slots))
        return number

    def write(self, rank, sources):
        self.transport.submit(Write(number := next(self.ids), endpoint_of(rank), sources, []))
        return number

    def ending(self, number):
        def arrived():
            self.endings |= {ending.write_id: ending for ending in self.transport.poll()}
            return self.endings.get(number)

        return wait_until(arrived)


@pytest.fixture
def zero(tmp_path):
    store = str(tmp_path / "store")
    peers = {
        rank: subprocess.Popen(
            [sys.executable, gloo_peer.__file__, store, str(rank), "4"],
            stdin=subprocess.PIPE,
            text=True,
        )
        for rank in (HEALTHY, KILLED, FROZEN)
    }
    try:
        zero = RankZero(gloo_peer.join(store, 0, 4), peers)
        yield zero
        zero.transport.close()
        dist.destroy_process_group()
    finally:
        for peer in peers.values():
            peer.kill()
            peer.communicate()


# One story, since starting the processes costs far more than anything that is done with them.
@pytest.mark.slow
def test_a_healthy_peer_outlives_a_killed_one_and_a_frozen_one(zero):
    for rank in zero.peers:
        zero.ask(rank, [0])
        assert zero.ending(zero.receive(rank, 1, None)).outcome is Outcome.DONE

    zero.peers[FROZEN].send_signal(signal.SIGSTOP)
    from_frozen, from_killed = zero.receive(FROZEN, 1, [11]), zero.receive(KILLED, 1, [10])
    zero.peers[KILLED].kill()
    assert zero.ending(from_killed).outcome is Outcome.BROKEN
    assert zero.ending(zero.write(KILLED, [0])).outcome is Outcome.REFUSED
    assert "nothing moved" in zero.ending(from_frozen).detail
    zero.ask(FROZEN, [5])
    zero.peers[FROZEN].send_signal(signal.SIGCONT)

    # A discarded transfer that is larger than the pool, between two good ones of several pieces.
    for sources in ([9, 8, 7, 6, 5], [0] * 30, [4, 3, 2, 1, 0]):
        zero.ask(HEALTHY, sources)
    receives = [
        zero.receive(HEALTHY, 5, [0, 1, 2, 3, 4]),
        zero.receive(HEALTHY, 30, None),
        zero.receive(HEALTHY, 5, range(5, 10)),
    ]
    assert [zero.ending(receive).outcome for receive in receives] == [Outcome.DONE] * 3

    for rank in (HEALTHY, FROZEN):
        zero.peers[rank].communicate(timeout=60)
        assert zero.peers[rank].returncode == 0
    assert zero.ending(zero.receive(HEALTHY, 1, [10])).outcome is not Outcome.DONE
    assert np.array_equal(zero.blocks[:10], blocks_of(HEALTHY)[9::-1])
    assert np.array_equal(zero.blocks[10:], blocks_of(0)[10:])
