"""The pool against a plain model of who holds each slot."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tests.support.caches import bare_pool
from tiering.node.blocks import Reservation
from tiering.store.ranking import ranked

SLOTS = 8
SEEDED = settings(derandomize=True, deadline=None, database=None)

# A key is the path to it in a tree, so its parent is the key without its last byte.
prompts = st.lists(st.sampled_from(b"ab"), min_size=1, max_size=6).map(
    lambda path: [bytes(path[: n + 1]) for n in range(len(path))]
)


def padded(key):
    return key.ljust(8)


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = bare_pool(SLOTS, 8)
        self.listed = set()  # What a directory would believe.
        self.pool.on_stored = self.listed.update
        self.pool.on_evicted = self.listed.difference_update
        self.taken = []  # Keys, the slots that they are being written to, and their lease.
        self.held = []  # Keys, their pinned slots, and their lease.

    def pinned_slots(self):
        return {slot for _, slots, _ in self.held for slot in slots if slot is not None}

    def taken_slots(self):
        return [slot for _, slots, _ in self.taken for slot in slots]

    @rule(keys=prompts)
    def take(self, keys):
        busy = {*self.pinned_slots(), *self.taken_slots()}
        before, lease = self.pool.count(), self.pool.lease()
        slots = self.pool.take(lease, len(keys))
        assert len(set(slots)) == min(len(keys), SLOTS - len(busy))
        assert busy.isdisjoint(slots)
        assert before.stored - self.pool.count().stored == max(0, len(slots) - before.unused)
        self.pool.memory[slots] = 0
        self.taken.append((keys[: len(slots)], slots, lease))

    @precondition(lambda self: self.taken)
    @rule(which=st.integers(0, 9), store=st.sampled_from([True, True, True, False]))
    def finish(self, which, store):
        keys, slots, lease = self.taken.pop(which % len(self.taken))
        if not store:
            self.pool.give_back(lease)
            return
        for key, slot in zip(keys, slots, strict=True):
            self.pool.memory[slot] = list(padded(key))
        before = self.pool.find(keys)
        self.pool.commit(lease, keys, [None, *keys][: len(keys)], slots)
        homes = self.pool.find(keys)
        for home, old, new in zip(homes, before, slots, strict=True):
            assert home == (new if old is None else old)
        self.held.append((keys, homes, lease))

    @rule(keys=prompts, start=st.integers(0, 3))
    def pin(self, keys, start):
        found, lease = self.pool.find(keys[start:]), self.pool.lease()
        assert self.pool.pin(lease, keys[start:]) == found
        self.held.append((keys[start:], found, lease))

    @rule(keys=prompts)
    def pin_leading(self, keys):
        found, lease = [*self.pool.find(keys), None], self.pool.lease()
        slots = self.pool.pin_leading(lease, keys)
        assert slots == found[: found.index(None)]
        self.held.append((keys[: len(slots)], slots, lease))

    @precondition(lambda self: self.held)
    @rule(which=st.integers(0, 9))
    def unpin(self, which):
        self.pool.unpin(self.held.pop(which % len(self.held))[2])

    @rule(keys=prompts, start=st.integers(0, 3), stop=st.integers(1, 6))
    def forget(self, keys, start, stop):
        keys = keys[start:stop]
        assert self.pool.forget(keys) == [key for key in keys if key in set(self.before)]
        assert self.pool.find(keys) == [None] * len(keys)

    @invariant()
    def the_ranking_has_every_block_once_and_after_its_parent(self):
        self.before = [entry.key for entry in ranked(self.pool.entries())]
        assert sorted(self.before) == sorted(self.listed)
        for at, key in enumerate(self.before):
            assert key[:-1] not in self.before[at:]

    @invariant()
    def all_that_extends_a_key_is_found_from_it(self):
        stored = set(self.pool.keys())
        for head in (b"a", b"b", b"ab", b"aaa"):
            below = (key for key in stored if key.startswith(head) and key != head)
            joined = [
                k for k in below if all(k[:n] in stored for n in range(len(head) + 1, len(k)))
            ]
            assert sorted(self.pool.extending([head])) == sorted(joined)

    @rule()
    def drop_a_lease(self):
        del self.held[:1], self.taken[:1]

    @rule(keys=prompts)
    def ask_for_room(self, keys):
        needed = sum(slot not in self.pinned_slots() for slot in self.pool.find(keys))
        room = SLOTS - len(self.pinned_slots()) - len(self.taken_slots())
        assert (self.pool.count_unpinned(keys), self.pool.count().available) == (needed, room)

    @precondition(lambda self: self.pool.count().stored > 3)
    @rule()
    def clear(self):
        self.pool.clear()
        assert self.pool.keys() == []

    @invariant()
    def every_slot_is_accounted_for(self):
        pool, counts = self.pool, self.pool.count()
        assert (counts.pinned, counts.taken) == (len(self.pinned_slots()), len(self.taken_slots()))
        places = Counter([*self.taken_slots(), *{*self.pinned_slots(), *pool.find(pool.keys())}])
        assert set(places.values()) <= {1}
        assert len(places) + counts.unused == SLOTS
        assert self.listed == set(pool.keys())

    @invariant()
    def stored_and_pinned_blocks_keep_their_bytes(self):
        stored = self.pool.keys()
        for keys, slots, _ in [(stored, self.pool.find(stored), None), *self.held]:
            for key, slot in zip(keys, slots, strict=True):
                assert slot is None or self.pool.memory[slot].tobytes() == padded(key)

    def teardown(self):
        self.held, self.taken = [], []
        assert sorted(self.pool.take(self.pool.lease(), SLOTS + 1)) == list(range(SLOTS))


TestPool = PoolMachine.TestCase
TestPool.settings = settings(SEEDED, max_examples=100, stateful_step_count=60)


@settings(SEEDED, max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["put", "hold", "let go"]), prompts), min_size=12))
def test_tails_are_evicted_before_heads(actions):
    pool, held = bare_pool(SLOTS, 8), []
    for action, keys in actions:
        if action == "put":
            with Reservation(pool, keys, 0):
                pass
        elif action == "hold":
            held.append(pool.lease())
            pool.pin_leading(held[-1], keys)
        elif held:
            pool.unpin(held.pop(len(keys) % len(held)))
        stored = set(pool.keys())
        assert all(key[:-1] in stored for key in stored if len(key) > 1)


def test_the_least_recently_used_prompt_goes_first():
    pool = bare_pool(4, 8)
    for keys in ([b"a", b"aa"], [b"b", b"bb"], [b"a", b"aa"], [b"c", b"cc"]):
        with Reservation(pool, keys, 0):
            pass
    assert sorted(pool.keys()) == [b"a", b"aa", b"c", b"cc"]


def test_using_a_tail_alone_keeps_its_head():
    pool = bare_pool(4, 8)
    for keys in ([b"a", b"aa"], [b"b", b"bb"], [b"aa"], [b"c", b"cc"]):
        with Reservation(pool, keys, 0):
            pass
    assert sorted(pool.keys()) == [b"a", b"aa", b"c", b"cc"]
