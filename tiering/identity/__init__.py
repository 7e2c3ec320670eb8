"""Knowing a model by its contents, for every engine.

Its config and its cache's format are a `Layout`, and nodes whose layouts differ refuse each other.
Its weights can change while it runs, so their digest goes into every key. A block is then right
for as long as it is kept, and engines share whenever their weights are equal.
"""
