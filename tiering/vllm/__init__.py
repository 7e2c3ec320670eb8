"""kvpeer in vLLM: `PeerTier` is a secondary tier, and `PeerConnector` uses the host's node."""

from tiering.vllm.version import require_supported_vllm

require_supported_vllm()  # Before the imports below, which another version may break obscurely.

from tiering.vllm.attached.connector import PeerConnector  # noqa: E402
from tiering.vllm.peer_tier import PeerTier  # noqa: E402

__all__ = ["PeerConnector", "PeerTier"]
