"""The real link and transport, as the settings describe them."""

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from p2p.core.settings import Settings
from p2p.discovery import is_directory
from transports import ControlLink, DataTransport
from transports.address import Address, find_ips, resolve_with_system
from transports.admission import Admission
from transports.interfaces import interface_of

if TYPE_CHECKING:
    from transports.nixl import NixlTransport

SECRET_VARIABLE = "KVPEER_SECRET"
SECOND_SECRET_VARIABLE = "KVPEER_SECOND_SECRET"
MAX_SECRET_BYTES = 4096


def open_link(settings: Settings, is_command: bool = False) -> ControlLink:
    from transports.zmq import ZmqLink

    return ZmqLink(
        settings.listen,
        advertise=settings.advertise,
        admission=admission_for(settings, is_command),
        peer_timeout_s=settings.peer_timeout_s,
    )


def admission_for(settings: Settings, is_command: bool = False) -> Admission:
    """A command dials only the nodes that its user names, so it admits those."""
    allow, secrets = settings.allow, _read_secrets(settings)
    if is_command:
        return Admission(allow, secrets, "dialled")
    if is_directory(settings.peers):
        return Admission(allow, secrets, "directory")
    return Admission(allow, secrets, "named" if settings.peers else "none")


def open_transport(
    pool: memoryview, block_bytes: int, settings: Settings, touch_pool: bool = True
) -> DataTransport:
    from transports.plane import DataPlane

    return DataPlane(
        pool,
        open_nixl(pool, block_bytes, settings, touch_pool),
        listen=settings.listen,
        port_offset=settings.data_port_offset,
        encrypt=settings.encrypt,
        timeout_s=settings.peer_timeout_s,
    )


def open_nixl(
    pool: memoryview, block_bytes: int, settings: Settings, touch_pool: bool = True
) -> "NixlTransport":
    from transports.nixl import NixlTransport

    interface = data_interface(settings)
    return NixlTransport(
        pool,
        block_bytes,
        backends=settings.backends,
        num_threads=settings.num_threads,
        allow_cma=settings.allow_cma,
        allow_tcp=settings.stock_peers,
        loopback=interface == "lo",
        interface=interface,
        touch_pool=touch_pool,
    )


def data_interface(settings: Settings) -> str | None:
    """The interface of `listen`, or of `advertise` with a wildcard. None leaves it to UCX."""
    listen = address = Address.parse(settings.listen)
    if listen.is_wildcard and settings.advertise:
        address = Address.parse(settings.advertise, default_port=0)
    try:
        ip = find_ips(address, resolve_with_system)[0]
    except OSError:
        return None  # An advertised name need only resolve elsewhere.
    if ip.is_loopback:
        return None if listen.is_wildcard else "lo"
    interface = interface_of(ip)
    return None if interface == "lo" else interface  # A routed IP on `lo` may come in by any.


def _read_secrets(settings: Settings) -> list[bytes]:
    """The one to use, and then any others to accept. Files win over variables."""
    if settings.secret_file is None:
        names = [name for name in (SECRET_VARIABLE, SECOND_SECRET_VARIABLE) if name in os.environ]
        return [_cleaned(name, os.fsencode(os.environ[name])) for name in names]
    secrets, files = [], settings.secret_file
    for path in [files] if isinstance(files, str) else files:
        source = f"secret_file {path!r}"
        try:
            with Path(path).open("rb") as file:
                secrets.append(_cleaned(source, file.read(MAX_SECRET_BYTES + 1)))
        except OSError as error:
            raise ValueError(f"cannot read {source}: {error.strerror}") from None
    return secrets


def _cleaned(source: str, secret: bytes) -> bytes:
    if len(secret) > MAX_SECRET_BYTES:
        raise ValueError(f"{source} is longer than {MAX_SECRET_BYTES} bytes")
    # An editor's byte-order mark or final newline must not make two copies of a secret differ.
    if secret.startswith((b"\xff\xfe", b"\xfe\xff")):
        with suppress(UnicodeDecodeError):  # Then it is binary, and began so by chance.
            secret = secret.decode("utf-16").encode()
    secret = secret.removeprefix(b"\xef\xbb\xbf").strip()
    if not secret:
        raise ValueError(f"{source} is empty")
    return secret
