"""The order in which writes are posted and polled, with an agent whose writes end on demand."""

from unittest.mock import Mock

import numpy as np

from transports import Completion, Endpoint, Outcome
from transports.nixl import sender
from transports.nixl.job import WriteJob
from transports.nixl.writers import WorkQueue

TARGET = Endpoint(b"", 0, 1024, 1 << 20)


def job(id, blocks=1):
    slots = np.arange(blocks, dtype=np.int32)
    return WriteJob(id, TARGET, b"target", slots, slots, may_wait=True)


def test_a_stream_of_writes_does_not_put_off_polling_an_earlier_one(monkeypatch):
    clock, agent, ended = Mock(), Mock(), []
    monkeypatch.setattr(sender, "time", clock)
    agent.post.side_effect, agent.is_done.return_value = [False, True], True
    sending = sender.Sender(agent, ended.append)
    for now, id in [(0.0, 1), (1.0, 2)]:
        clock.monotonic.return_value = now
        sending.send(job(id))
        sending.poll(now)
    assert ended == [Completion(2, Outcome.DONE), Completion(1, Outcome.DONE)]


def test_small_jobs_overtake_a_large_one_but_cannot_starve_it():
    queue, taken = WorkQueue(num_writers=1), []
    queue.put(job(0, blocks=4))
    for id in range(1, 6):
        queue.put(job(id))
        taken.append(queue.take(0, wait_until=0).job.id)
    assert taken == [1, 2, 3, 0, 4]
