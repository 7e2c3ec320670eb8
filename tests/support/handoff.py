"""One side of a hand-off: a real tier whose writes and messages can be made to fail."""

from datetime import timedelta

from kvpeer.contents import block_for
from p2p.parts import open_link, open_transport
from tests.support.waiting import wait_until
from tiering import Layout, Parts, Tier
from transports.faults import Fault, FaultyLink, FaultyTransport, Plan, Rule

WAIT_S = 60
STALL = Rule(Fault.STALL)


def prompt(name, length=8):
    return [f"{name}/{position}".encode() for position in range(length)]


def join_gloo(store, rank, size):
    """A group of its own, beside the engine's default one."""
    import torch.distributed as dist

    timeout = timedelta(seconds=WAIT_S)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=size, rank=rank)
    return dist.new_group(backend="gloo")


class Side:
    """Its methods take and return plain data, so it also works in a child process."""

    def open(self, layout, slots, settings, transport=open_transport):
        def faulty_link(settings):
            self.link = FaultyLink(open_link(settings), Plan())
            return self.link

        def faulty_transport(pool, block_bytes, settings):
            self.transport = FaultyTransport(transport(pool, block_bytes, settings), Plan())
            return self.transport

        parts = Parts(link=faulty_link, transport=faulty_transport)
        self.tier = Tier(layout, slots * layout.block_bytes, parts=parts, **settings)
        self.offers, self.loads = {}, {}
        return self.tier.address

    def close(self):
        self.tier.close()

    def inject(self, *rules):
        """With no rules, the faults stop and stalled writes move."""
        self.link.set_plan(Plan(rules))
        self.transport.set_plan(Plan(rules))

    def await_fault(self, fault):
        wait_until(lambda: self.transport.fired[fault] + self.link.fired[fault])

    def status(self):
        return self.tier.status()

    def await_table(self, name, size):
        wait_until(lambda: self.status().tables[name] == size)

    def await_count(self, name, least=1):
        wait_until(lambda: self.status().counts.get(name, 0) >= least)

    def leftovers(self):
        status = self.status()
        figures = status.tables | {
            "pinned": status.pool.pinned,
            "quarantined": status.pool.quarantined,
            "internal_errors": status.counts.get("internal_errors", 0),
        }
        return {name: figure for name, figure in figures.items() if figure}

    def await_idle(self):
        try:
            wait_until(lambda: not self.leftovers())
        except AssertionError:
            raise AssertionError(f"still held: {self.leftovers()}") from None

    def seal(self, id):
        self.offers[id].seal()

    def abort(self, id):
        self.offers[id].abort()


class BlockSide(Side):
    """Each block's bytes follow from its key."""

    def start(self, block_bytes, slots, settings):
        return self.open(Layout(block_bytes), slots, settings)

    def start_on_gloo(self, store, rank, block_bytes, slots, settings):
        from transports.distributed import DistributedTransport

        def transport(pool, block_bytes, settings):
            return DistributedTransport(pool, block_bytes, group, timeout_s=600)

        group = join_gloo(store, rank, 2)
        return self.open(Layout(block_bytes), slots, settings, transport)

    def blocks(self, keys):
        return [block_for(key, self.tier.layout.block_bytes).tobytes() for key in keys]

    def put(self, keys):
        return self.tier.put(keys, self.blocks(keys))

    def intact(self, keys):
        """How many leading blocks are here, once each has been checked."""
        with self.tier.get(keys) as held:
            assert [block.tobytes() for block in held] == self.blocks(keys[: len(held)])
            return len(held)

    # As a producer

    def add(self, id, keys, start=0):
        """Offer `keys`, computing those from `start` on."""
        if id not in self.offers:
            self.offers[id] = self.tier.offer(id)
        assert self.offers[id].add(keys, self.blocks(keys[start:]), start) == len(keys)
        return self.offers[id].remote

    def offer(self, id, keys):
        remote = self.add(id, keys)
        self.seal(id)
        self.status()  # The tier's thread has now seen all of that.
        return remote

    def push(self, id, consumer):
        self.offers[id].push(consumer)

    # As a consumer

    def claim(self, remote, keys):
        self.loads[remote.id] = self.tier.claim(remote, keys)

    def result(self, id):
        return self.loads[id].result(WAIT_S)

    def on_load(self, id, method, *arguments):
        return getattr(self.loads[id], method)(*arguments)

    def release(self, remote):
        self.tier.release(remote)
