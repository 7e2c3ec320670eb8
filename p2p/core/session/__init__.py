"""Sessions: who this node is talking to, and how each conversation opens and closes."""
