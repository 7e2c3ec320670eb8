"""The load engine, which brings blocks from *sources* into a *sink* for every kind of host."""
