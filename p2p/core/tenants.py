"""A hand-off's id comes from a request, so each tenant's ids are kept apart from the others'.

Otherwise a request could end, or release, another tenant's offer by repeating its id. Stock peers
know nothing of this, and go by the plain id.
"""

import hashlib
import json

from p2p.core.messages import MAX_ID_CHARS

_MARK, _TAG_CHARS = " of tenant ", 32


def id_for_tenant(id: str, salt: str | None) -> str:
    """One that nobody can write without knowing `salt`."""
    if not salt:
        return id
    tag = hashlib.sha256(json.dumps([salt, id]).encode()).hexdigest()[:_TAG_CHARS]
    return id[: MAX_ID_CHARS - len(_MARK) - _TAG_CHARS] + _MARK + tag


def tenant_for(salt: str | bytes | None) -> int:
    """All that a node keeps of a salt. Disks hold it, so what is hashed here must never change."""
    if not salt:
        return 0
    data = salt.encode(errors="surrogatepass") if isinstance(salt, str) else salt
    return int.from_bytes(hashlib.sha256(b"kvpeer tenant\0" + data).digest()[:8]) >> 1


def plain_id(id: str) -> str:
    return id.rpartition(_MARK)[0] or id
