"""Moving a cache: one node lists its blocks, and another loads them in the background."""
