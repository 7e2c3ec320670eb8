import json
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tiering import Remote
from tiering.params import Params, parse_params

PEER = {"kv_request_id": "r1", "remote_host": "127.0.0.1", "remote_port": 5710}
FLAT_NULLS = dict.fromkeys(
    ["remote_engine_id", "remote_request_id", "remote_block_ids", "remote_host", "remote_port"]
)
FLAT_DECODE = {
    "do_remote_prefill": True,
    "remote_request_id": "r1",
    "remote_host": "127.0.0.1",
    "remote_port": 5710,
}


@pytest.mark.parametrize("raw", [None, {}, {"remote_decoder": None}, {"unrelated": 1}, FLAT_NULLS])
def test_a_request_may_ask_for_nothing(raw):
    assert parse_params(raw) == Params()


@pytest.mark.parametrize("rest", [{}, FLAT_NULLS, {"do_remote_prefill": False}])
def test_a_flat_prefill_needs_no_remote_field(rest):
    assert parse_params({"do_remote_decode": True, **rest}) == Params(produces=True, is_flat=True)


def test_a_prefill_may_also_pull():
    params = parse_params({"remote_decoder": {"kv_request_id": "r0"}, "remote_kv_source": PEER})
    assert params == Params(produces=True, offer_id="r0", pull="127.0.0.1:5710")
    assert params.handoff is None


@pytest.mark.parametrize("raw", [{"remote_prefiller": PEER}, FLAT_DECODE])
def test_a_hand_off_wins_over_a_pull(raw):
    params = parse_params({**raw, "remote_kv_source": PEER})
    assert (params.handoff, params.pull) == (Remote("127.0.0.1:5710", "r1"), None)
    assert not params.produces


def test_the_flat_dialect_can_be_left_to_another_connector():
    raw = {**FLAT_DECODE, "do_remote_decode": "nonsense", "remote_kv_source": PEER}
    assert parse_params(raw, flat=False) == Params(pull="127.0.0.1:5710")


@pytest.mark.parametrize("host", ["::1", "[::1]"])
def test_ipv6_hosts_and_ports_as_text(host):
    raw = {"remote_kv_source": {"remote_host": host, "remote_port": "5710"}}
    assert parse_params(raw).pull == "[::1]:5710"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_request_id", None),
        ("kv_request_id", ""),
        ("kv_request_id", "two\nlines"),
        ("remote_host", 7),
        ("remote_host", "tcp://localhost"),
        ("remote_port", True),
        ("remote_port", 0),
        ("remote_port", 65536),
        ("remote_port", "http"),
        ("remote_ranks", []),
        ("remote_ranks", "127.0.0.1:1"),
        ("remote_ranks", ["127.0.0.1:1", "127.0.0.1:0"]),
    ],
)
def test_a_bad_field_is_named_and_drops_only_its_role(name, value):
    params = parse_params(
        {
            "remote_decoder": {"kv_request_id": "r0"},
            "remote_prefiller": {**PEER, name: value},
            "remote_kv_source": PEER,
        }
    )
    (problem,) = params.problems
    assert problem.startswith(f"remote_prefiller.{name}: ")
    assert (params.offer_id, params.handoff, params.pull) == ("r0", None, "127.0.0.1:5710")


@pytest.mark.parametrize(
    ("raw", "problem"),
    [
        ([], "kv_transfer_params: expected an object, not list"),
        ({"remote_decoder": "r0"}, "remote_decoder: expected an object, not str"),
        ({"remote_decoder": {}}, "remote_decoder.kv_request_id: expected text, not null"),
        ({"do_remote_decode": "no"}, "do_remote_decode: expected true or false, not str"),
        ({"do_remote_prefill": True, **FLAT_NULLS}, "remote_request_id: expected text, not null"),
    ],
)
def test_problems_say_what_was_expected(raw, problem):
    assert parse_params(raw) == Params(problems=(problem,))


@pytest.mark.parametrize("addresses", [["[::1]:1"], ["127.0.0.1:1", "localhost:2", "[::1]:3"]])
@pytest.mark.parametrize(
    ("prefill", "marker"),
    [
        ({"do_remote_decode": True}, "do_remote_prefill"),
        ({"remote_decoder": {"kv_request_id": "r0"}}, "remote_prefiller"),
    ],
)
def test_a_reply_reaches_the_consumer_in_the_dialect_asked(prefill, marker, addresses):
    offers = tuple(Remote(address, "r0") for address in addresses)
    reply = json.loads(json.dumps(parse_params(prefill).reply(*offers)))
    assert reply[marker]
    assert parse_params(reply) == Params(producers=offers)


def test_a_reply_names_one_offer():
    with pytest.raises(ValueError, match="same id"):
        Params().reply(Remote("127.0.0.1:1", "a"), Remote("127.0.0.1:2", "b"))
    with pytest.raises(ValueError, match="not 0"):
        Params().reply()


ROLES = ["remote_decoder", "remote_prefiller", "remote_kv_source", "do_remote_decode"]
NAMES = st.sampled_from([*ROLES, *PEER, *FLAT_DECODE, "remote_ranks"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.just("localhost")
VALUES = st.recursive(
    LEAVES, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=16
)


@settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
@given(st.dictionaries(NAMES, VALUES))
def test_any_json_parses_and_every_problem_is_one_short_line(raw):
    for problem in parse_params(raw).problems:
        assert problem.isprintable()
        assert len(problem) < 1000


def kv_hints(endpoint="tcp://10.0.0.5:5710", protocol="0.1", version="1.0", make=dict):
    retain = make(action_type="cpu.retain", action_version="7", payload={})
    payload = {"source_control_endpoint": endpoint, "block_hashes": [1]}
    fetch = make(action_type="kv.fetch", action_version=version, payload=payload)
    return make(protocol_version=protocol, actions=[retain, fetch])


@pytest.mark.parametrize("make", [dict, SimpleNamespace])
@pytest.mark.parametrize("endpoint", ["tcp://10.0.0.5:5710", "tcp://[::1]:5710", "a.b:5710"])
def test_kv_hints_name_a_peer(make, endpoint):
    params = parse_params(None, hints=kv_hints(endpoint, make=make))
    assert params == Params(pull=endpoint.removeprefix("tcp://"))


def test_a_peer_in_the_parameters_wins_over_kv_hints():
    for raw in ({"remote_kv_source": PEER}, {"remote_prefiller": PEER}):
        assert parse_params(raw, hints=kv_hints()) == parse_params(raw)
    assert parse_params({"remote_decoder": PEER}, hints=kv_hints()).pull == "10.0.0.5:5710"


def test_kv_hints_for_others_are_left_alone():
    hints = {"protocol_version": "9", "actions": [{"action_type": "cpu.retain"}, 7]}
    assert parse_params(None, hints=hints) == Params()


@pytest.mark.parametrize(
    ("hints", "field"),
    [
        ("kv.fetch", "actions"),
        (kv_hints(protocol="0.2"), "protocol_version"),
        (kv_hints(version="2.0"), "action_version"),
        (kv_hints(version=1), "action_version"),
        *((kv_hints(bad), "source_control_endpoint") for bad in (None, "ipc://a", "a", "a:0")),
    ],
)
def test_bad_kv_hints_are_named_and_drop_no_other_role(hints, field):
    params = parse_params({"remote_decoder": PEER}, hints=hints)
    assert (params.offer_id, params.pull) == ("r1", None)
    assert [problem.partition(":")[0] for problem in params.problems] == [f"kv_hints.{field}"]


def test_a_salt_keeps_a_requests_id_apart_and_stays_out_of_the_reply():
    prefill = {"remote_decoder": {"kv_request_id": "r1"}}
    params = parse_params(prefill, salt="tenant")
    reply = params.reply(Remote("host:1", params.offer_id))

    assert reply["remote_prefiller"]["kv_request_id"] == "r1"
    ids = [parse_params(reply, salt=salt).handoff.id for salt in ("tenant", "other", None)]
    assert (ids[0], ids[2], len(set(ids))) == (params.offer_id, "r1", 3)
