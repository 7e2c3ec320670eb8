"""The ranges in `allow`, and the addresses that no other setting can admit."""

import ipaddress
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Network

from transports.address import IP

_IPV4_MAPPED = IPv6Network("::ffff:0:0/96")
# The last four bytes of these name an IPv4 host: the old "compatible" form, and NAT64.
_IPV4_CARRIERS = (IPv6Network("::/96"), IPv6Network("64:ff9b::/96"))


class AllowList:
    """Addresses and CIDR ranges."""

    def __init__(self, entries: Sequence[str] = ()) -> None:
        if isinstance(entries, str):
            raise ValueError(f"allow must be a list of addresses and ranges, not {entries!r}")
        self._ranges = [_parse_range(entry) for entry in entries]

    def __len__(self) -> int:
        return len(self._ranges)

    def __contains__(self, ip: IP) -> bool:
        return any(ip in allowed for allowed in self._ranges)

    def forbids(self, ip: IP) -> str:
        """Why `ip` is out of bounds whoever is there, or nothing.

        Clouds serve credentials on a link-local address, so only an entry that is itself link-local
        allows one: `0.0.0.0/0` does not. Loopback is limited only by a list that names part of it.
        """
        if _is_link_local(ip) and not any(r.is_link_local and ip in r for r in self._ranges):
            return f"{ip} is link-local, and the allow-list does not name it"
        if ip.is_loopback and ip not in self and any(r.is_loopback for r in self._ranges):
            return f"{ip} is not on the allow-list"
        return ""


def _is_link_local(ip: IP) -> bool:
    if any(ip in carrier for carrier in _IPV4_CARRIERS):
        return IPv4Address(ip.packed[-4:]).is_link_local
    return ip.is_link_local


def _parse_range(entry: str) -> IPv4Network | IPv6Network:
    try:
        network = ipaddress.ip_network(str(entry).strip())
    except ValueError as error:
        raise ValueError(
            f"bad allow entry {entry!r}: give an IP address or a range such as 10.0.0.0/8 ({error})"
        ) from None
    if isinstance(network, IPv6Network) and network.subnet_of(_IPV4_MAPPED):
        return IPv4Network((network.network_address.packed[-4:], network.prefixlen - 96))
    return network
