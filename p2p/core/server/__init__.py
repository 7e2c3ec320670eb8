"""The server role: the side that finds blocks and writes them."""
