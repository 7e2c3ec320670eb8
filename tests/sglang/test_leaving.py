"""A server with several ranks evacuates after it has left DNS."""

import socket
from contextlib import closing
from ipaddress import ip_address

from p2p.discovery import dns
from tests.support.waiting import wait_until
from tiering.sglang.ranks import Rank
from transports.address import Address
from transports.admission import Admission

OWN, LEAVER, STRANGER = "192.0.2.1", "192.0.2.2", "192.0.2.3"  # Judged, and never dialled.


def test_a_rank_takes_evacuations_from_its_counterpart_that_has_left_dns(monkeypatch):
    listed = [OWN, LEAVER]
    monkeypatch.setattr(dns, "RESOLVE_EVERY_S", 0.01)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: [[(ip,)] * 5 for ip in listed])
    rank = Rank(replica=0, replicas=1, position=1, width=2, writer=1)
    options = {"address": f"{OWN}:5711", "held_keys": None}
    with closing(rank.open_discovery("dns://fleet:5710", **options)) as discovery:
        assert discovery.members() == [f"{LEAVER}:5711"]
        listed.remove(LEAVER)
        wait_until(lambda: not discovery.members())
        admission = Admission(peers="named")
        admission.follow(discovery)

        assert not admission.objection_to_evacuating(ip_address(LEAVER), Address(LEAVER, 5711))
        assert admission.objection_to_evacuating(ip_address(STRANGER), Address(STRANGER, 5711))
