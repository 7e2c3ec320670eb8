"""vLLM's pool as the node sees it. Lives on the driver's thread, and never takes vLLM's lock."""

from array import array

from p2p import Status
from p2p.interface import Claim, Fetch, Find
from tiering.service import Service
from tiering.vllm.lender import Lender


class EnginePoolOwner:
    sums: "array[int] | None" = None

    def __init__(self, service: Service, lender: Lender) -> None:
        self._service, self._lender = service, lender

    def find(self, request: Find) -> None:
        self._lender.finds.append(request)

    def recheck(self, keys: list[bytes]) -> None:
        """With no sums kept, each block is summed as it is sent."""

    def accept_push(self, claim: Claim, keys: list[bytes]) -> Fetch | None:
        return None  # Only vLLM gives out slots.

    def status(self) -> Status:
        tables = {"loads": len(self._service.loader), "engine_lookups": len(self._lender)}
        return self._service.status(self._lender.pins, None, tables)
