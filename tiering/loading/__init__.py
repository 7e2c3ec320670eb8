"""The load engine, which brings blocks from *sources* into a *store* for every kind of host."""
