"""Data planes outside a node, with the tickets that a node's core would issue."""

import itertools
import mmap
from collections import defaultdict, namedtuple
from dataclasses import replace

from tests.support.waiting import wait_until
from transports import Write
from transports.admission import Admission
from transports.data import Ticket
from transports.nixl import NixlTransport
from transports.paths import Expect
from transports.plane import DataPlane
from transports.slots import objection_to_destinations

ADDRESS = "127.0.0.1:1"  # Only its host is used.
Place = namedtuple("Place", "address reach endpoint")


def open_plane(pool, block_len, allow_cma=False, **options):
    nixl = NixlTransport(pool, block_len, allow_cma=allow_cma, allow_tcp=False, loopback=True)
    return DataPlane(pool, nixl, **options)


class Side:
    def __init__(
        self, secrets=(), allow=(), block_len=4096, slots=8, fill=0, ip="127.0.0.1", **options
    ):
        self.memory = mmap.mmap(-1, slots * block_len)
        self.memory[:] = bytes([fill]) * len(self.memory)
        self.admission = Admission(allow, secrets)
        self.plane = open_plane(memoryview(self.memory), block_len, listen=f"{ip}:0", **options)
        self.endpoint = self.plane.start(lambda: None)
        self.reach = self.plane.listen(f"{ip}:1", self.admission)
        self.place = Place(f"{ip}:1", self.reach, self.endpoint)
        self._ids, self._news = itertools.count(1), defaultdict(list)

    def expect(self, ticket, slots):
        self.plane.expect(Expect(ticket, slots, self.endpoint.block_len))

    def written(self):
        size = self.endpoint.block_len
        return [at // size for at in range(0, len(self.memory), size) if self.memory[at]]

    def submit(self, to, ticket, count=1, start=0, **target):
        to = getattr(to, "place", to)
        slots, ticket = range(count), Ticket(to.address, to.reach, ticket, start)
        write = Write(next(self._ids), replace(to.endpoint, **target), slots, slots, ticket)
        self.plane.submit(write)
        return write.id

    def story(self, id):
        for completion in self.plane.poll():
            self._news[completion.write_id].append(completion)
        return [completion.outcome for completion in self._news[id]]

    def ending(self, id):
        wait_until(lambda: any(outcome.is_ending for outcome in self.story(id)))
        return self._news[id][-1]

    def write(self, *arguments, **options):
        return self.ending(self.submit(*arguments, **options))

    def close(self):
        self.plane.close()


class Ticketing:
    """Has the target expect each write, and revoke its tickets at a fence."""

    def __init__(self, plane, windows, secrets):
        self._plane, self._windows, self._secrets = plane, windows, secrets
        self._tickets, self._metadata = [], None

    def __getattr__(self, name):
        return getattr(self._plane, name)

    def start(self, wake):
        endpoint = self._plane.start(wake)
        self._reach = self._plane.listen(ADDRESS, Admission(secrets=self._secrets))
        return self._opened(endpoint)

    def submit(self, write):
        target, slots = write.target, write.destinations
        if owner := self._windows.get(target.metadata):
            ticket = Ticket(ADDRESS, owner._reach, f"{id(self)} {write.id}")
            is_sound = not objection_to_destinations(slots, len(slots), target.num_blocks)
            if is_sound and owner._metadata == target.metadata:
                owner._plane.expect(Expect(ticket.id, slots, target.block_len))
                owner._tickets.append(ticket.id)
            write = replace(write, ticket=ticket)
        self._plane.submit(write)

    def fence_window(self):
        while self._tickets:
            self._plane.revoke(self._tickets.pop())
        return self._opened(self._plane.fence_window())

    def _opened(self, endpoint):
        self._metadata, self._windows[endpoint.metadata] = endpoint.metadata, self
        return endpoint
