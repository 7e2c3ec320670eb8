"""Moves bytes and messages between nodes. Knows nothing of keys or requests."""

from transports.control import ControlLink, Loss, Lost, Received
from transports.data import Completion, DataTransport, Endpoint, Outcome, Write

__all__ = [
    "Completion",
    "ControlLink",
    "DataTransport",
    "Endpoint",
    "Loss",
    "Lost",
    "Outcome",
    "Received",
    "Write",
]
