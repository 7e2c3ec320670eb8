"""A range of ports in `peers`, for real tiers and the command, with the default settings."""

import pytest
from safetensors.numpy import load_file

from tests.support.command import kvpeer, write_keys
from tests.support.ports import reserved_ports
from tests.support.waiting import wait_until
from tiering import Layout, Tier

KEYS = [bytes([number]) * 32 for number in range(4)]
BLOCKS = [key * 32 for key in KEYS]


@pytest.mark.parametrize("flag", [["--peers"], []], ids=["flag", "argument"])
def test_a_sibling_and_the_command_find_the_last_port_of_a_range(tmp_path, flag):
    def usable():
        with first.load(KEYS) as load:
            return load.result().usable

    with reserved_ports(2) as port:
        peers, layout = f"127.0.0.1:{port}-{port + 1}", Layout(block_bytes=1024)
        with (
            Tier(layout, "1MiB", listen=f"127.0.0.1:{port}", peers=peers) as first,
            Tier(layout, "1MiB", listen=f"127.0.0.1:{port + 1}", peers=peers) as last,
        ):
            last.put(KEYS, BLOCKS)
            keys, out = write_keys(tmp_path / "keys", KEYS), tmp_path / "out.safetensors"
            done = kvpeer("fetch", *flag, peers, "--keys", keys, "--out", out)
            assert done.returncode == 0, done.stderr
            assert load_file(out)["blocks"].tobytes() == b"".join(BLOCKS)

            wait_until(lambda: usable() == len(KEYS))
