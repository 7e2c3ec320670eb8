"""How a command finds nodes, names their models and blocks, and asks for them."""
