import pytest

from transports.address import Address, parse_ip
from transports.admission import Admission, Party
from transports.allow import AllowList


@pytest.mark.parametrize(
    ("text", "host", "port", "loopback", "wildcard"),
    [
        ("127.0.0.1:5710", "127.0.0.1", 5710, True, False),
        ("LocalHost:0", "LocalHost", 0, True, False),
        ("[::1]:5710", "::1", 5710, True, False),
        ("[::ffff:127.0.0.1]:1", "::ffff:127.0.0.1", 1, True, False),
        ("0.0.0.0:65535", "0.0.0.0", 65535, False, True),
        ("[::]:1", "::", 1, False, True),
        ("*:1", "*", 1, False, True),
        ("pod_0.kv-cache.svc.:80", "pod_0.kv-cache.svc.", 80, False, False),
    ],
)
def test_an_address_is_kept_as_typed(text, host, port, loopback, wildcard):
    address = Address.parse(text)
    assert (address.host, address.port, str(address)) == (host, port, text)
    assert (address.is_loopback, address.is_wildcard) == (loopback, wildcard)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("host", "port is missing"),
        ("[::1]", "port is missing"),
        (":5710", "host is missing"),
        ("host:", "must be a number"),
        ("host:-1", "must be a number"),
        ("host:\u0665", "must be a number"),
        ("host:1\n", "must be a number"),
        ("host:65536", "0 to 65535"),
        ("::1:5710", "needs brackets"),
        ("[host]:1", "brackets go around"),
        ("[::1]5710", "brackets go around"),
        ("tcp://host:1", "without a scheme"),
        ("[fe80::1%eth0]:1", "zone"),
        ("a;b:1", "neither"),
        ("a..b:1", "neither"),
        ("a." * 125 + "a:1", "longer than"),
        ("127.1:1", "four decimal numbers"),
        ("2130706433:1", "four decimal numbers"),
        ("0x7f000001:1", "four decimal numbers"),
        ("0177.0.0.1:1", "four decimal numbers"),
    ],
)
def test_a_bad_address_names_its_cause(text, cause):
    with pytest.raises(ValueError, match=f"bad address .*{cause}"):
        Address.parse(text)


@pytest.mark.parametrize(("text", "full"), [("a", "a:7"), ("a:1", "a:1"), ("::1", "[::1]:7")])
def test_a_bare_host_takes_the_default_port(text, full):
    assert str(Address.parse(text, default_port=7)) == full


@pytest.mark.parametrize(
    ("entries", "ip", "allowed"),
    [
        ([], "10.1.2.3", True),
        ([], "::1", True),
        ([], "169.254.0.7", False),
        ([], "::ffff:169.254.0.7", False),
        ([], "::ffff:a9fe:7", False),
        ([], "::169.254.0.7", False),
        ([], "64:ff9b::169.254.0.7", False),
        ([], "fe80::1", False),
        (["0.0.0.0/0"], "169.254.0.7", False),
        (["169.254.0.0/24"], "169.254.0.7", True),
        (["10.0.0.0/8", "::1"], "10.255.0.1", True),
        (["10.0.0.0/8", "::1"], "::ffff:10.0.0.1", True),
        (["10.0.0.0/8", "::1"], "::1", True),
        (["10.0.0.0/8", "::1"], "127.0.0.1", False),
        (["::ffff:10.0.0.0/104"], "10.0.0.1", True),
        (["::/0"], "::ffff:10.0.0.1", False),
    ],
)
def test_the_allow_list_decides(entries, ip, allowed):
    admission = Admission(entries, secrets=[b"a secret"])  # So that only the list can object.
    assert (admission.objection(Party(parse_ip(ip)), 0) == "") == allowed


@pytest.mark.parametrize("entries", [["somehost"], ["10.0.0.1/8"], ["10.0.0.1:80"], "10.0.0.1"])
def test_a_bad_allow_list_is_refused(entries):
    with pytest.raises(ValueError, match="allow"):
        AllowList(entries)
