"""Which checks apply to which transports, and running them."""

import contextlib
from collections.abc import Callable

from transports.conformance import common, one_sided, two_sided
from transports.conformance.bench import Bench, Factory

Check = Callable[[Bench], None]


def checks(*, ordered: bool = False, restart: bool = True, fence: bool = True) -> list[Check]:
    """An `ordered` transport's peers are fixed, so it is never asked to survive a restart."""
    chosen: list[Check] = [
        common.blocks_land_in_their_slots_and_nowhere_else,
        common.every_write_ends_once,
        common.an_empty_write_ends,
        common.a_detached_target_is_attached_again,
        common.an_unknown_target_fails_alone,
        common.a_closed_pool_is_not_written,
    ]
    if ordered:
        chosen += [
            two_sided.a_discarded_transfer_keeps_its_place,
            two_sided.a_refusal_ends_only_that_link,
            two_sided.unequal_counts_fail,
        ]
    else:
        chosen += [one_sided.bad_writes_are_refused, one_sided.each_write_has_its_own_stride]
    if fence:
        own = two_sided.a_fence_keeps_the_order if ordered else one_sided.an_old_window_is_shut
        chosen += [common.fenced_writes_end, common.nothing_lands_after_a_fence, own]
    if restart and not ordered:
        chosen.append(one_sided.a_restarted_target_is_reached)
    return chosen


def run_check(check: Check, factory: Factory, *, timeout_s: float = 20.0) -> None:
    """Run one check on fresh transports. Raises `ConformanceError`, or whatever they raise."""
    with contextlib.closing(Bench(factory, timeout_s)) as bench:
        check(bench)


def run(
    factory: Factory,
    *,
    ordered: bool = False,
    restart: bool = True,
    fence: bool = True,
    timeout_s: float = 20.0,
) -> dict[str, str]:
    """Run every check that applies. Returns what went wrong, by the name of each failed check."""
    failures = {}
    for check in checks(ordered=ordered, restart=restart, fence=fence):
        try:
            run_check(check, factory, timeout_s=timeout_s)
        except Exception as error:
            failures[check.__name__] = f"{type(error).__name__}: {error}"
    return failures
