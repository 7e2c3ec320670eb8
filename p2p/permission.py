"""Who may list, fill or evict a node's cache. docs/security.md gives the rules."""

from contextlib import suppress
from ipaddress import IPv6Address

from p2p.core.admin import Caller
from p2p.core.messages import AdminRequest, Fill
from p2p.core.settings import Settings
from p2p.discovery.contract import Discovery, Vouching
from p2p.parts import has_secret
from transports.address import IP, Address, parse_ip, resolve_with_system
from transports.interfaces import interface_of


def objection_to(
    request: AdminRequest, caller: Caller, settings: Settings, discovery: Discovery
) -> str:
    """Why it is refused, or nothing. This may wait for DNS or for a directory."""
    if has_secret(settings):
        return ""  # The link has already turned away all who lack it.
    origin = parse_ip(caller.origin)
    if isinstance(origin, IPv6Address):
        origin = origin.ipv4_mapped or origin
    if isinstance(request, Fill) and request.evacuation:
        if origin and request.source == caller.name and _is_member(caller.name, origin, discovery):
            return ""
        return f"with no secret it takes evacuations only from its peers, and not {caller.name}"
    if origin and _is_here(origin):
        return ""
    return (
        f"with no secret it lists, fills and evicts only for its own host, and not {origin}: "
        "run the command there, or give both a secret"
    )


def _is_member(name: str, origin: IP, discovery: Discovery) -> bool:
    claimed = Address.parse(name)
    members = [Address.parse(member) for member in discovery.members()]
    if isinstance(discovery, Vouching):
        members += map(Address.parse, discovery.vouched_for(name))
    # Only the members' own names are resolved, so a stranger cannot make this node look one up.
    for member in (member for member in members if member.port == claimed.port):
        ips = _ips(member)
        # Between two addresses of one host, the kernel picks either as the source.
        if origin in ips or (_is_here(origin) and (claimed.ip in ips or claimed == member)):
            return origin in ips or any(map(_is_here, ips))
    return False


def _is_here(ip: IP) -> bool:
    return ip.is_loopback or interface_of(ip) is not None


def _ips(address: Address) -> list[IP]:
    from transports.zmq.names import find_ips

    with suppress(OSError):
        return find_ips(address, resolve_with_system)
    return []
