"""A disk under the pool. ../README.md describes its files."""
