"""vLLM's pool as the node sees it. Lives on the driver's thread, and never takes vLLM's lock."""

from array import array

from p2p import Status
from p2p.interface import Claim, Fetch, Find
from tiering.service import Service
from tiering.vllm.lender import Lender
from tiering.vllm.pool import EnginePool


class EnginePoolOwner:
    def __init__(self, service: Service, pool: EnginePool, lender: Lender) -> None:
        self._service, self._pool, self._lender = service, pool, lender
        self.sums: array[int] | None = pool.sums

    def find(self, request: Find) -> None:
        self._lender.finds.append(request)

    def recheck(self, keys: list[bytes]) -> None:
        self._pool.recheck(keys)

    def accept_push(self, claim: Claim, keys: list[bytes]) -> Fetch | None:
        return None  # Only vLLM gives out slots.

    def status(self) -> Status:
        tables = {"loads": len(self._service.loader), "engine_lookups": len(self._lender)}
        status = self._service.status(self._lender.pins, self._pool.stored, tables)
        if rotten := self._pool.rotten:
            status.counts["rotten_blocks"] = rotten
        return status
