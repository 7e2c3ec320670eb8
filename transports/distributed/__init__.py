"""An `OrderedTransport` on `torch.distributed`. Importing this package imports torch."""

from transports.distributed.transport import DistributedTransport

__all__ = ["DistributedTransport"]
