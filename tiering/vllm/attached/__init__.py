"""vLLM on its host's node: vLLM's own workers copy between the device and the node's pool."""
