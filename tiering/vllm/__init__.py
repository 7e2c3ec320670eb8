"""kvpeer as a secondary tier of vLLM: `{"type": "PeerTier", "module_path": "tiering.vllm"}`."""

from tiering.vllm.version import require_supported_vllm

require_supported_vllm()  # Before the import below, which another version may break obscurely.

from tiering.vllm.peer_tier import PeerTier  # noqa: E402

__all__ = ["PeerTier"]
