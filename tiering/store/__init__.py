"""Where a node keeps blocks: its memory, its disk, and the tables of what is in them."""
