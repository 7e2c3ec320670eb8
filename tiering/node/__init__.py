"""A node, the models that it holds, and what an engine in its process does with one of them."""
