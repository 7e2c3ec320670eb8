"""A disk under the pool. docs/wire.md describes its files."""
