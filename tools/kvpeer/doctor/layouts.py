"""Whether two peers' blocks are interchangeable, field by field."""

from collections.abc import Iterator

from kvpeer.doctor.findings import Finding, failed, ok, warning
from p2p import Layout

_FIXES = {
    "block_bytes": "use the same model, block size, KV dtype and parallelism on both",
    "hash_seed": "start both with the same PYTHONHASHSEED",
    "fingerprint": "it is a digest of the model and its cache's format; start both the same way",
}


def compare_layouts(first: Layout, second: Layout) -> Iterator[Finding]:
    """A failure for exactly those differences that make the two refuse each other."""
    differences = first.differences(second)
    stated = _stated(first), _stated(second)
    for name in {**stated[0], **stated[1]}:
        if name in differences:
            text = "{!r} on the first, and {!r} on the second".format(*differences[name])
            yield failed(name, text, _FIXES.get(name, f"start both with the same {name}"))
        elif name in stated[0] and name in stated[1]:
            yield ok(name, repr(stated[0][name]))
        elif not (first.fingerprint and second.fingerprint):  # Or those speak for it.
            who, values = ("first", stated[0]) if name in stated[0] else ("second", stated[1])
            yield warning(name, f"only the {who} states it, as {values[name]!r}")


def _stated(layout: Layout) -> dict[str, object]:
    fingerprint = {"fingerprint": layout.fingerprint} if layout.fingerprint else {}
    sizes = {"block_bytes": layout.block_bytes, "hash_seed": layout.hash_seed}
    return {**layout.fields, **sizes, **fingerprint}
