"""The real link and transport, as the settings describe them."""

import os
from contextlib import suppress
from pathlib import Path

from p2p.core.settings import Settings
from transports import ControlLink, DataTransport
from transports.address import Address, resolve_with_system
from transports.interfaces import interface_of

SECRET_VARIABLE = "KVPEER_SECRET"
MAX_SECRET_BYTES = 4096


def open_link(settings: Settings) -> ControlLink:
    from transports.zmq import ZmqLink

    return ZmqLink(
        settings.listen,
        advertise=settings.advertise,
        allow=settings.allow,
        secret=_read_secret(settings),
        peer_timeout_s=settings.peer_timeout_s,
    )


def open_transport(pool: memoryview, block_bytes: int, settings: Settings) -> DataTransport:
    from transports.nixl import NixlTransport

    interface = data_interface(settings)
    return NixlTransport(
        pool,
        block_bytes,
        backends=settings.backends,
        num_threads=settings.num_threads,
        allow_cma=settings.allow_cma,
        loopback=interface == "lo",
        interface=interface,
        touch_pool=True,
    )


def data_interface(settings: Settings) -> str | None:
    """The interface of `listen`, or of `advertise` with a wildcard. None leaves it to UCX."""
    from transports.zmq.names import find_ips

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


def has_secret(settings: Settings) -> bool:
    return settings.secret_file is not None or SECRET_VARIABLE in os.environ


def _read_secret(settings: Settings) -> bytes | None:
    if settings.secret_file is not None:
        source = f"secret_file {settings.secret_file!r}"
        try:
            with Path(settings.secret_file).open("rb") as file:
                secret = file.read(MAX_SECRET_BYTES + 1)
        except OSError as error:
            raise ValueError(f"cannot read {source}: {error.strerror}") from None
    elif SECRET_VARIABLE in os.environ:
        source, secret = SECRET_VARIABLE, os.fsencode(os.environ[SECRET_VARIABLE])
    else:
        return None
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
