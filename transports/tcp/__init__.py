"""Blocks over plain sockets, from the sender's pool into slots that the receiver chose."""
