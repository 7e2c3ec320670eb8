"""The data plane on NIXL. Importing this package does not load NIXL itself."""

from transports.nixl.transport import NixlTransport

__all__ = ["NixlTransport"]
