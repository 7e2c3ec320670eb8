"""The benchmark's two sides, in this process, which has already paid for importing SGLang."""

import pytest

from kvpeer.console import Failure
from kvpeer.lab.bench.sglang import SHAPE, Side
from kvpeer.lab.sglang_host import write_model


def test_the_benchmark_moves_pages_through_both_back_ends_and_checks_them(tmp_path):
    write_model(tmp_path / "model", **SHAPE)
    server, client = Side(tmp_path, 2), Side(tmp_path, 2)
    try:
        client.build("page_first", server.build("page_first", None))
        with pytest.raises(Failure, match="only 0 of 2 pages"):
            client.fetch("dynamic")
        server.store()
        assert min(client.fetch("file"), client.fetch("dynamic"), client.copy()) > 0
        client._ranks["dynamic"].storage.tier.memory[:] = 0
        with pytest.raises(Failure, match="wrong bytes"):
            client.fetch("dynamic", is_here=True)
    finally:
        client.close()
        server.close()
