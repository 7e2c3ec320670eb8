"""Whether two peers' blocks are interchangeable, field by field."""

from collections.abc import Iterator

from kvpeer.client.vllm_keys import is_vllm
from kvpeer.doctor.findings import Finding, failed, ok, warning
from kvpeer.views.node_view import brief
from p2p import Layout
from p2p.core.layout import STOCK_LABEL, TABLE_SUFFIX
from p2p.interface import NO_MODEL

_FIXES = {
    "block_bytes": "use the same model, block size, KV dtype and parallelism on both",
    "hash_seed": "start both with the same PYTHONHASHSEED",
    "fingerprint": "it is a digest of the model and its cache's format; start both the same way",
    "kv_cache_layout": "give both the same attention back end, or the same KV cache layout",
}


def compare_layouts(first: Layout, second: Layout) -> Iterator[Finding]:
    """A failure for exactly those differences that keep the two from sharing."""
    if (first == NO_MODEL) != (second == NO_MODEL):
        text = f"the {'first' if first == NO_MODEL else 'second'} has no model yet"
        yield failed("model", text, "attach an engine to it")
        return
    if is_vllm(first) != is_vllm(second):
        yield _other_kinds("first" if is_vllm(first) else "second")
        return
    if is_vllm(first) and (STOCK_LABEL in first.fields) != (STOCK_LABEL in second.fields):
        who = "first" if STOCK_LABEL in first.fields else "second"
        text = f"only the {who} states its weights, model config and KV layout: none is checked"
        fix = f"start both the same way and give the {who} stock_peers=true, or run kvpeer on both"
        yield warning("identity", text, fix)
        if not (first.fields and second.fields):  # Otherwise one holds blocks of an older identity.
            first, second = first.for_stock(), second.for_stock()
    elif first.weights != second.weights:
        text = f"{first.weights!r} on the first, and {second.weights!r} on the second"
        yield warning("weights", text, "only engines whose weights are equal share blocks")
    elif first.weights:
        yield ok("weights", repr(first.weights))
    differences = first.differences(second)
    stated = _stated(first), _stated(second)
    for name in {**stated[0], **stated[1]}:
        if differing := [entry for entry in differences if _is_part(entry, name)]:
            for entry in differing:
                text = "{!r} on the first, and {!r} on the second".format(*differences[entry])
                yield failed(entry, text, _FIXES.get(entry, f"start both with the same {entry}"))
        elif name in stated[0] and name in stated[1]:
            value = stated[0][name]
            yield ok(name, repr(brief(name, value) if isinstance(value, str) else value))
        elif not (first.fingerprint and second.fingerprint):  # Or those speak for it.
            who, values = ("first", stated[0]) if name in stated[0] else ("second", stated[1])
            yield warning(name, f"only the {who} states it, as {values[name]!r}")


def _other_kinds(which: str) -> Finding:
    return failed(
        "kind",
        f"their blocks differ in kind: only the {which} has vLLM's keys and vLLM's order of bytes",
        "no setting makes them share. vLLM shares with vLLM, with a `serve --socket` that vLLM "
        "attaches to, and with a `serve --load` of blocks that were fetched from vLLM",
    )


def _is_part(entry: str, field: str) -> bool:
    return entry.startswith(field[:-1]) if field.endswith(TABLE_SUFFIX) else entry == field


def _stated(layout: Layout) -> dict[str, object]:
    fingerprint = {"fingerprint": layout.fingerprint} if layout.fingerprint else {}
    sizes = {"block_bytes": layout.block_bytes, "hash_seed": layout.hash_seed}
    return {**layout.compared_fields, **sizes, **fingerprint}
