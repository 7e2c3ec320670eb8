"""`kvpeer chaos`: real tiers in real processes, put through faults and checked from outside."""
