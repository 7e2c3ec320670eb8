"""Where blocks are kept: our own pool, and slots that an engine grants from its own."""
