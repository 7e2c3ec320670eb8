"""Mutual TLS from secrets that the whole fleet shares.

A secret gives one key and one self-signed certificate, which are the same on every node. A node
shows that of its first secret, and trusts those of all.
"""

import hashlib
import os
import ssl
from collections.abc import Sequence
from datetime import datetime

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def contexts(secrets: Sequence[bytes]) -> tuple[ssl.SSLContext, ssl.SSLContext]:
    """One to listen with, and one to dial with."""
    keys = list(map(_key, secrets))
    trusted = b"".join(map(_certificate, keys)).decode()
    own = keys[0].private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    pair = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with os.fdopen(os.memfd_create("kvpeer-tls"), "wb", buffering=0) as file:  # `ssl` needs a path.
        file.write(own + _certificate(keys[0]))
        for context in pair:
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.check_hostname = False
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=trusted)
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    pair[0].num_tickets = 0
    return pair


def _key(secret: bytes) -> Ed25519PrivateKey:
    # The public key lets guesses be tested offline, so each guess is made costly.
    seed = hashlib.scrypt(secret, salt=b"kvpeer tls 1", n=2**14, r=8, p=1, dklen=32)
    return Ed25519PrivateKey.from_private_bytes(seed)


def _certificate(key: Ed25519PrivateKey) -> bytes:
    public = key.public_key()
    name = x509.Name.from_rfc4514_string(f"CN={public.public_bytes_raw().hex()}")
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=public,
        serial_number=1,
        not_valid_before=datetime(1970, 1, 1),
        not_valid_after=datetime(9999, 1, 1),
    )
    return builder.sign(key, None).public_bytes(Encoding.PEM)
