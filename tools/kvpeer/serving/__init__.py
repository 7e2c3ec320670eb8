"""What `kvpeer serve` adds to a node: its log, and its HTTP routes."""
