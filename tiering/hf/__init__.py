"""The machinery behind `tiering.transformers`."""


class Refusal(ValueError):
    """Its text is the cause. Users get it as an `UnsupportedCache`."""
