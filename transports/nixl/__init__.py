"""The data plane on NIXL. Importing this package does not load NIXL itself."""

from transports.nixl.agent import Agent, AgentOptions, Disconnected, NixlError
from transports.nixl.transport import NixlTransport

__all__ = ["Agent", "AgentOptions", "Disconnected", "NixlError", "NixlTransport"]
