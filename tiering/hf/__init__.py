"""The machinery behind `tiering.transformers`."""


class UnsupportedCache(ValueError):
    """This model's or this cache's KV cannot be stored as blocks that any prompt may share."""
