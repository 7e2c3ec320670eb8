"""What `kvpeer copy` and `kvpeer evict` do. The nodes themselves move the blocks."""
