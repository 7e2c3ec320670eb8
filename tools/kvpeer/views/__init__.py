"""What `kvpeer status` shows of a node, and of a fleet."""
