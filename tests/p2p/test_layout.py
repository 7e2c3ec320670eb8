"""Fields that hold a table of values."""

import pytest

from p2p import Layout
from p2p.core.layout import table
from p2p.core.messages import VERSION, Connect, Hello, decode, encode


def differences(ours, theirs, name="config.*"):
    return Layout(64, fields={name: ours}).differences(Layout(64, fields={name: theirs}))


def test_a_mismatch_names_the_entries_that_differ():
    ours, theirs = table({"a": 1, "b": [2], "c": None}), table({"b": [3], "a": 1, "d": "x"})

    assert differences(ours, theirs) == {"config.b": ([2], [3]), "config.d": (None, "x")}
    assert differences(ours, theirs, "config") == {"config": (ours, theirs)}


@pytest.mark.parametrize("theirs", ["", "[1]", '{"a": 1}', '{"a":' * 800], ids=len)
def test_other_text_is_still_a_mismatch_as_it_is_for_a_released_node(theirs):
    assert differences(table({"a": 1}), theirs)


@pytest.mark.parametrize("changed", ["entry-0", "entry-999", "huge"])
def test_a_table_of_any_size_fits_a_hello_and_every_entry_counts(changed):
    entries = {f"entry-{number}": number for number in range(1000)} | {"huge": "\u00e9" * 9000}
    hello = Hello(VERSION, 1, 1, 1, fields={"config.*": table(entries)})
    received = decode(encode(Connect("a:1", b"", 0, 1, 64, "", kvpeer=hello))).layout

    assert len(differences(received.fields["config.*"], table({**entries, changed: -1}))) == 1
