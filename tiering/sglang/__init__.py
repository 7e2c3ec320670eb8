"""kvpeer in SGLang: `PeerStorage` is a HiCache storage back end."""

from importlib.metadata import PackageNotFoundError, version

SUPPORTED_SERIES = "1.0"  # A change of weights is seen through methods that SGLang may rename.

try:  # Before the import below, which another version may break obscurely.
    _found = version("sglang")
except PackageNotFoundError:
    _found = "none"
if not _found.startswith(f"{SUPPORTED_SERIES}."):
    raise ImportError(f"tiering.sglang needs SGLang {SUPPORTED_SERIES}.x, and found {_found}")

from tiering.sglang.storage import PeerStorage  # noqa: E402

__all__ = ["PeerStorage"]
