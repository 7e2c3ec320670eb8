"""Engines of several tensor-parallel ranks: the heads that each holds, and how they agree."""
