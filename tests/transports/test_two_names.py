import pytest

from tiering import Layout, Reason, Tier


@pytest.mark.parametrize(
    ("settings", "hosts"),
    [
        ({}, ["127.0.0.1", "localhost"]),
        ({}, ["localhost", "127.0.0.1"]),
        ({"listen": "0.0.0.0:0", "advertise": "127.0.0.1"}, ["127.0.0.1", "127.0.0.2"]),
        (
            {"listen": "0.0.0.0:0", "advertise": "127.0.0.1"},
            ["127.0.0.2", "127.0.0.3", "localhost"],
        ),
    ],
)
def test_a_tier_loads_from_one_node_under_all_its_names(settings, hosts):
    settings = {**settings, "allow": ["127.0.0.0/8"]}
    with Tier(Layout(4096), "1MiB", **settings) as server, Tier(Layout(4096), "1MiB") as client:
        port = server.address.split(":")[1]
        for n, host in enumerate(hosts * 3):
            server.put([b"%d" % n], [bytes(4096)])
            result = client.load([b"%d" % n], f"{host}:{port}").result()
            assert result.reason is Reason.COMPLETE, (host, result)
