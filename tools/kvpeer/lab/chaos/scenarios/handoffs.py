"""Hand-offs that are refused, aborted, late or not needed."""

import time
from dataclasses import replace

from kvpeer.lab.chaos.blocks import LAYOUT
from kvpeer.lab.chaos.peer import Peer
from kvpeer.lab.chaos.scenario import BOTH_PATHS, Table
from kvpeer.lab.chaos.trial import A_PREFIX, BLOCKS, SLOTS, Trial
from kvpeer.lab.checks import require, wait_for
from tiering import Reason, Remote, Shard, parse_params
from transports.faults import Fault, Rule

table = Table()


def sealed_offer(trial: Trial, producer: Peer, blocks: int = BLOCKS) -> tuple[Remote, list[bytes]]:
    keys = trial.prompt(blocks=blocks)
    remote = producer.offer(keys[0].decode(), keys)
    producer.seal(remote.id)
    return remote, keys


def require_no_receive(consumer: Peer) -> None:
    require(not consumer.said("fetch"), "the consumer asked for blocks")


@table.add()
def handoff_released_unclaimed(trial: Trial) -> None:
    """A consumer aborts before it is scheduled. The producer is released, and sends nothing."""
    producer, consumer = trial.pair(warm=False)
    remote, _ = sealed_offer(trial, producer)
    require(producer.squat() == BLOCKS, "the offer did not keep its blocks")
    released_at = time.monotonic()
    consumer.release(remote)
    trial.slots_come_back(producer, since=released_at)
    require_no_receive(consumer)


@table.add()
def handoff_already_cached(trial: Trial) -> None:
    """A consumer has every block already. The producer is released, and sends nothing."""
    producer, consumer = trial.pair(warm=False)
    remote, keys = sealed_offer(trial, producer)
    consumer.put(keys)
    claimed_at = time.monotonic()
    trial.completes(consumer, consumer.claim(remote, keys))
    trial.slots_come_back(producer, since=claimed_at)
    require_no_receive(consumer)


@table.add()
def handoff_release_fails(trial: Trial) -> None:
    """A release cannot be delivered, as the two sides do not match. It is only logged."""
    producer = trial.node(replace(LAYOUT, hash_seed="other"), hold_timeout_s=0.5)
    consumer = trial.node()
    consumer.release(sealed_offer(trial, producer)[0])
    wait_for("the log line", lambda: any("not delivered" in line for line in consumer.logged()))
    require(not any("a load ended" in line for line in consumer.logged()), "a load was reported")
    require_no_receive(consumer)


@table.add(BOTH_PATHS, {policy: policy for policy in ("recompute", "fail")})
def handoff_fails(trial: Trial, case: str) -> None:
    """A receive fails. The engine gets one ending, under either policy, and its slots back."""
    producer, consumer = trial.pair(failure_policy=case)
    trial.inject(producer, Rule(Fault.BREAK, skip=2, times=1))
    load = consumer.claim(*sealed_offer(trial, producer))
    keeps = [0] if case == "fail" else A_PREFIX
    result = trial.falls_back(consumer, load, Reason.TRANSFER_FAILED, keeps=keeps)
    require(result.failed == (case == "fail"), f"under {case}, failed is {result.failed}")
    wait_for("the load to retire", lambda: consumer.is_retired(load))
    trial.slots_come_back(producer)


@table.add()
def handoff_released_again(trial: Trial) -> None:
    """After a failed receive, more releases come under its id. A retry's round goes on."""
    producer, consumer = trial.pair()
    remote, keys = sealed_offer(trial, producer)
    trial.inject(producer, Rule(Fault.REFUSE))
    trial.falls_back(consumer, consumer.claim(remote, keys), Reason.TRANSFER_FAILED)
    wait_for("the failed round to end", lambda: not producer.is_writing())
    retry = trial.catch_midway(producer, consumer, lambda: consumer.claim(remote, keys))
    for _ in range(2):
        consumer.release(remote)
    consumer.lookup(keys, producer.address)  # Its answer shows that the releases have been read.
    producer.heal()
    trial.completes(consumer, retry)


@table.add()
def handoff_claimed_late(trial: Trial) -> None:
    """The offer has expired, and half of it is evicted. The consumer gets the rest at once."""
    producer, consumer = trial.pair(hold_timeout_s=1)
    remote, keys = sealed_offer(trial, producer)
    trial.slots_come_back(producer)
    producer.vacate()
    producer.put(keys[: BLOCKS // 2])
    trial.falls_back(consumer, consumer.claim(remote, keys), Reason.MISS, keeps=[BLOCKS // 2])


@table.add()
def handoff_from_bare_request(trial: Trial) -> None:
    """A prefill request names no consumer and no id. Every notice carries the producer's id."""
    producer, consumer = trial.pair(warm=False)
    nulls = dict.fromkeys(["remote_host", "remote_port", "remote_request_id"])
    for id, fields in {"bare": {}, "nulls": nulls}.items():
        prefill = parse_params({"do_remote_decode": True, **fields})
        require(prefill.produces and not prefill.problems, f"it was read as {prefill}")
        reply = prefill.reply(producer.offer(id, keys := trial.prompt()))
        producer.seal(id)
        [remote] = parse_params(reply).producers
        trial.completes(consumer, consumer.claim(remote, keys))
    trial.slots_come_back(producer)
    named = [notice["offer"] for type in ("fetch", "release") for notice in consumer.said(type)]
    require(named == ["bare", "nulls"] * 2, f"the notices named {named}")


@table.add()
def handoff_of_replicated_kv(trial: Trial) -> None:
    """Four producer ranks hold the same KV, as with MLA. One is read, and all are released."""
    producers, consumer = [trial.node(slots=BLOCKS) for _ in range(4)], trial.node()
    keys = trial.prompt()
    remotes = [producer.offer("replicated", Shard().keys(keys)) for producer in producers]
    for producer in producers:
        producer.seal("replicated")
    claimed_at = time.monotonic()
    result = consumer.claim_replicated(remotes, keys)
    require(result and result.usable == BLOCKS, f"the hand-off fell short: {result}")
    for producer in producers:
        trial.slots_come_back(producer, since=claimed_at)
    senders = sum(bool(producer.said("slice_done")) for producer in producers)
    require(senders == 1, f"{senders} ranks sent blocks")


@table.add(cases={"pool": (BLOCKS, SLOTS), "limit": (SLOTS, BLOCKS)})
def handoff_too_large(trial: Trial, case: tuple[int, int]) -> None:
    """A hand-off can never fit. It is refused on arrival, and the next one goes on."""
    slots, limit = case
    producer, consumer = trial.node(), trial.node(slots=slots, max_load_blocks=limit)
    refused = consumer.claim(*sealed_offer(trial, producer, 2 * BLOCKS))
    trial.falls_back(consumer, refused, Reason.TOO_LARGE, keeps=[0])
    require_no_receive(consumer)
    trial.completes(consumer, consumer.claim(*sealed_offer(trial, producer)))
    trial.slots_come_back(producer)


@table.add()
def handoff_aborted_in_queue(trial: Trial) -> None:
    """A hand-off that waits for capacity is aborted. It ends at once, and the next goes on."""
    producer, consumer = trial.pair(warm=False)
    consumer.squat()
    aborted, waiting = (consumer.claim(*sealed_offer(trial, producer)) for _ in range(2))
    wait_for("both to queue", lambda: len(consumer.said("keep")) == 2)
    aborted_at = time.monotonic()
    consumer.cancel(aborted)
    trial.falls_back(consumer, aborted, Reason.CANCELLED, since=aborted_at, keeps=[0])
    consumer.vacate()
    trial.completes(consumer, waiting)


@table.add(BOTH_PATHS)
def handoff_aborted_while_moving(trial: Trial) -> None:
    """A moving hand-off is aborted. It ends at once, and retires when nothing more can land."""
    producer, consumer = trial.pair(drain_timeout_s=60)
    remote, keys = sealed_offer(trial, producer)
    load = trial.catch_midway(producer, consumer, lambda: consumer.claim(remote, keys))
    aborted_at = time.monotonic()
    consumer.cancel(load)
    trial.falls_back(consumer, load, Reason.CANCELLED, since=aborted_at, keeps=A_PREFIX)
    consumer.squat()
    is_early = trial.path != "tcp" and consumer.is_retired(load)
    require(not is_early, "it retired with writes still to land")
    trial.late_writes_are_harmless(producer, consumer)
    wait_for("the load to retire", lambda: consumer.is_retired(load))


@table.add()
def producer_aborts(trial: Trial) -> None:
    """A producer had a prefix cached, computes some more, and is aborted. All of that arrives."""
    producer, consumer = trial.pair()
    keys, cached, computed = trial.prompt(), BLOCKS // 4, BLOCKS // 2
    producer.put(keys[:cached])
    load = consumer.claim(Remote(producer.address, "doomed"), keys)
    producer.offer("doomed", keys[:computed], cached)
    wait_for("what was offered", lambda: consumer.progress(load) == computed)
    aborted_at = time.monotonic()
    producer.abort("doomed")
    trial.falls_back(consumer, load, Reason.ABORTED, since=aborted_at, keeps=[computed])
