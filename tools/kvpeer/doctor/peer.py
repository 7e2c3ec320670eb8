"""The steps to a peer, in the order that a load takes them. The first to fail ends the check."""

import os
import time
from collections.abc import Iterator

from kvpeer.client.peers import GIVE_PORT, Deadline, meet, open_tier
from kvpeer.console import Failure, cause
from kvpeer.doctor.findings import Finding, Verdict, failed, ok, warning
from kvpeer.flags import GivenSettings
from p2p import Layout, PeerError, PeerInfo, Reason, Settings
from p2p.core.messages import PING_KEY
from p2p.core.sizes import format_size
from p2p.parts import SECRET_VARIABLE, admission_for
from tiering import Tier
from transports.address import Address, find_ips, parse_ip, resolve_with_system
from transports.interfaces import is_here
from transports.paths import UNPROBED
from transports.zmq import local_address_towards
from transports.zmq.knock import Forbidden, Greeting, knock

_GIVE_SECRET = f"give the peer's secret with --secret-file or {SECRET_VARIABLE}"
_PROBE_S = 3.0  # Blocks go by TCP until RDMA has carried a probe.
_BE_ITS_USER = "run as the peer's user or as root, or give both a secret"


class PeerCheck:
    def __init__(self, peer: str, given: GivenSettings) -> None:
        self._peer = peer
        self._settings = settings = Settings.parse(given)
        self._admission = admission_for(settings, is_command=True)
        self._has_secret = bool(self._admission.secrets)
        # This asks whether one peer works at all, however slowly. Its test block has no checksum.
        self._given = {"stall_timeout_s": settings.load_timeout_s / 2, **given}
        self._given |= {"peers": (), "prefill_tokens_per_s": None, "verify": False}
        self.layouts: list[Layout] = []  # Once the peer has stated them, the latest first.

    def run(self) -> Iterator[Finding]:
        yield (reach := self._reach())
        if reach.verdict is Verdict.FAILED:
            return
        try:
            info, [address] = meet([self._peer], self._given, Deadline(None))
        except PeerError as error:
            is_refused = error.reason is Reason.DENIED and not self._has_secret
            yield self._not_admitted() if is_refused else _explain_inquiry(error)
            return
        self.layouts = info.layouts or [info.layout]
        yield ok("dial-back", f"it dialled back, as {info.address}")
        if info.address != self._peer:
            yield from self._check_own_name(info.address)
        try:
            tier = open_tier(info, info.layout, address, 1, self._given)
        except (Failure, PeerError, RuntimeError) as error:
            text = f"no node with its layout can start here: {cause(error)}"
            yield failed("handshake", text, "fix this machine's failures first")
            return
        with tier:
            yield (handshake := _shake_hands(tier, info, address))
            if handshake.verdict is not Verdict.FAILED:
                yield _move_a_block(tier, info, address)

    def _reach(self) -> Finding:
        try:
            greeting = knock(self._peer, self._admission, self._settings.peer_timeout_s)
        except Forbidden as error:
            is_listed = "allow-list" in str(error)
            fix = "add its address or its range to --allow" if is_listed else _BE_ITS_USER
            return failed("reach", str(error), fix)
        except ConnectionRefusedError:
            fix = "start it, and check its port and `listen`: the default is loopback only"
            return failed("reach", "the connection was refused", fix)
        except OSError as error:
            fix = "check the host's name, the route to it, and that a firewall admits this port"
            return failed("reach", cause(error), fix)

        match greeting:
            case Greeting.SILENT:
                fix = f"resume or restart it if it is frozen; otherwise {GIVE_PORT}"
                return failed("reach", "it takes connections, but says nothing", fix)
            case Greeting.HUNG_UP:
                return self._not_admitted()
            case Greeting.FOREIGN:
                return failed("reach", "what listens there is not a KV peer", GIVE_PORT)
            case Greeting.SECRET if not self._has_secret:
                return failed("reach", "it requires a secret, and none is set here", _GIVE_SECRET)
            case Greeting.NO_SECRET if self._has_secret:
                fix = "set the secret on both or on neither; a stock peer cannot use one"
                return failed("reach", "a secret is set here, and it has none", fix)
        return ok("reach", f"it listens, with {'a' if self._has_secret else 'no'} secret")

    def _not_admitted(self) -> Finding:
        """A node tells a stranger nothing, but only one thing can be wrong from where this is."""
        ip = parse_ip(local_address_towards(self._peer))
        if any(map(is_here, find_ips(Address.parse(self._peer), resolve_with_system))):
            fix = f"{_BE_ITS_USER}; if its `allow` names part of loopback, add {ip}"
            return failed("admission", f"it does not admit user {os.geteuid()} at {ip}", fix)
        fix = f"add {ip} to its `peers` or `allow`"
        fix += "" if self._has_secret else ", or give both a secret"
        return failed("admission", f"it does not admit this host, {ip}", fix)

    def _check_own_name(self, name: str) -> Iterator[Finding]:
        """Its own loads, and those that a directory sends to it, go by the name that it gives."""
        try:
            knock(name, self._admission, self._settings.peer_timeout_s)
        except (Forbidden, OSError, ValueError) as error:
            yield warning(
                "own address",
                f"it calls itself {name}, which cannot be dialled from here: {cause(error)}",
                "set its `advertise` to an address that other nodes can reach",
            )


def _explain_inquiry(error: PeerError) -> Finding:
    if error.reason is Reason.DENIED:
        return failed("admission", str(error), f"{_GIVE_SECRET}, and be within its `allow`")
    if error.reason is Reason.INCOMPATIBLE:
        return failed("handshake", str(error), "run the same version of kvpeer on both")
    return failed(
        "dial-back",
        str(error),
        "behind a firewall or NAT, pass --listen with an open port, --advertise with the address "
        "that the peer can reach, and --allow with the one that it calls from",
    )


def _shake_hands(tier: Tier, info: PeerInfo, address: str) -> Finding:
    result = tier.lookup([], address).result()  # It needs a session, and asks for nothing.
    if result.reason is Reason.COMPLETE:
        kind = "stock vLLM" if info.is_stock else "kvpeer"
        return ok("handshake", f"{kind}, with blocks of {format_size(info.layout.block_bytes)}")
    fix = _overload_or(result.reason, "its log says why it refused or dropped the session")
    return failed("handshake", f"{result.reason}: {result.detail}", fix)


def _move_a_block(tier: Tier, info: PeerInfo, address: str) -> Finding:
    if info.is_stock:
        return warning("data path", "cannot be checked: a stock peer has no test block to send")
    give_up_at = time.monotonic() + _PROBE_S
    while True:
        tier.clear()
        tier.memory[:] = 255
        with tier.load([PING_KEY], address) as load:
            result, is_right = load.result(), not tier.memory.any()
        if result.reason is not Reason.COMPLETE:
            fix = "let it reach our data port, which is --data-port-offset above --listen"
            text = f"{result.reason}: {result.detail}"
            return failed("data path", text, _overload_or(result.reason, fix))
        if not is_right:
            fix = "do not load from it with `verify` off; try --no-allow-cma, to find the bad path"
            return failed("data path", "its test block arrived with wrong bytes", fix)
        peer = max(tier.status().peers, key=lambda peer: peer.path)
        text = f"it wrote a test block into this process by {peer.path}: {peer.path_reason}"
        if peer.path_reason != UNPROBED:
            return ok("data path", text)
        if time.monotonic() > give_up_at:
            return warning("data path", text, "check that RDMA is routed between the two hosts")


def _overload_or(reason: Reason, fix: str) -> str:
    return "try again, or raise the limit that it names" if reason is Reason.OVERLOADED else fix
