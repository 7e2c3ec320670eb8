"""The protocol: keys, slots and peers."""
