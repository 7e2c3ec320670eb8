"""The client role: the side that asks for blocks and receives them."""
