"""Putting the contents of the weights, and of a request's adapter, into vLLM's block hashes.

Every cache that goes by those hashes is then right whatever changes: the device's, vLLM's pool and
its other tiers, the host's node and each peer. Only the engine's own thread calls this.
"""

import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from vllm.lora.request import LoRARequest
from vllm.v1.request import Request

from p2p.interface import logger, printable
from tiering.identity.files import Stamp, stamp
from tiering.identity.weights import Weights
from tiering.vllm.internals import Engine, rehash

FEW_ADAPTERS = 1024  # Beyond this many, those that are no longer loaded are forgotten.


class _Name(NamedTuple):
    weights: str
    adapter: str = ""


@dataclass
class _Named:
    request: Request
    name: _Name | None = None  # None while it has hashes that no other request can have.


@dataclass
class _Adapter:
    digest: str | None  # None if it may not be what the workers have loaded.
    files: set[Stamp] | None  # As they were before it was loaded.


class Naming:
    def __init__(self, engine: Engine, revision: str | None) -> None:
        self._engine = engine
        self._live = engine.sum_weights()
        self._weights = Weights(self._live, engine.checkpoints(), revision)
        self.weights = self._weights.name  # As the last step had them. Any thread may read it.
        self.on_change: Callable[[], object] = lambda: None
        self._stand_in = secrets.token_hex(8)  # For weights with no name, until they may change.
        self._requests: dict[str, _Named] = {}
        self._adapters: dict[int, _Adapter] = {}
        self._is_in_doubt = self._was_updated = self._is_updating = False
        # vLLM keeps what its encoder made of an image under the image's hash alone.
        self._has_embeddings = self._are_embeddings_old = False
        engine.watch(self)

    def is_private(self, id: str) -> bool:
        """Whether its KV may come from more than one set of weights, and so is of use to nobody."""
        return id in self._requests and self._requests[id].name is None

    def request(self, id: str) -> Request | None:
        """Unlike the scheduler, this has it until its last blocks have been stored."""
        return self._requests[id].request if id in self._requests else None

    def forget(self, id: str) -> None:
        self._requests.pop(id, None)

    # What the engine does

    def adding(self, request: Request) -> None:
        if request.request_id not in self._requests:  # Or this is more input for a stream.
            self._requests[request.request_id] = named = _Named(request)
            if (wanted := request.lora_request) and wanted.lora_int_id not in self._adapters:
                self._note_files(wanted)
            self._has_embeddings |= bool(request.mm_features)
            self._rename(named, self._name_of(request))

    def may_have_changed(self, by_update: bool) -> None:
        self._is_in_doubt = True
        self._was_updated |= by_update

    def starting_update(self) -> None:
        self._is_updating = True
        self.may_have_changed(by_update=True)

    def loading_adapter(self, adapter: LoRARequest) -> None:
        known = self._adapters.get(adapter.lora_int_id)
        if adapter.load_inplace or known is None or known.files is None:
            self._note_files(adapter)

    def removed_adapter(self, id: int) -> None:
        if adapter := self._adapters.get(id):  # It is loaded afresh if a request wants it.
            adapter.digest = adapter.files = None

    def stepping(self) -> None:
        """Weights change only between steps, so one look here covers any number of changes."""
        has_changed = self._is_in_doubt
        if self._is_updating:
            self._is_updating = self._engine.is_in_update()
            self._are_embeddings_old |= self._has_embeddings
        can_read = not (self._is_updating or self._engine.is_asleep)
        if self._is_in_doubt and can_read:
            self._look_again()
        if (name := self._weights.name) != self.weights:
            self.weights, has_changed = name, True
            self.on_change()
        if self._adapters:
            self._review_adapters(can_read)
        if self._are_embeddings_old and can_read and not any(r.mm_features for r in self._begun()):
            self._engine.forget_embeddings()
            self._are_embeddings_old, has_changed = False, True
        if not (has_changed or self._adapters):
            return
        for named in self._requests.values():
            request = named.request
            if not request.is_finished() and (name_now := self._name_of(request)) != named.name:
                has_kv = request.num_computed_tokens > 0
                if named.name or not has_kv:
                    self._rename(named, None if has_kv else name_now)

    def _look_again(self) -> None:
        before, self._live = self._live, self._engine.sum_weights()
        self._weights.observe(self._live, self._was_updated)
        if self._live != before or self._live.unread:
            self._stand_in = secrets.token_hex(8)
            self._are_embeddings_old |= self._has_embeddings
        if self._was_updated:
            for adapter in self._adapters.values():
                adapter.digest = None
        self._is_in_doubt = self._was_updated = False

    def _name_of(self, request: Request) -> _Name | None:
        if self._is_updating or (request.mm_features and self._are_embeddings_old):
            return None
        weights = self.weights or self._stand_in
        if request.lora_request is None:
            return _Name(weights)
        adapter = self._adapters.get(request.lora_request.lora_int_id)
        return _Name(weights, adapter.digest) if adapter and adapter.digest else None

    def _unfinished(self) -> Iterator[Request]:
        return (
            named.request for named in self._requests.values() if not named.request.is_finished()
        )

    def _begun(self) -> Iterator[Request]:
        return (request for request in self._unfinished() if request.num_computed_tokens)

    def _rename(self, named: _Named, name: _Name | None) -> None:
        named.name = name
        rehash(named.request, *(name or _Name(secrets.token_hex(8))))

    # Adapters

    def _note_files(self, wanted: LoRARequest) -> _Adapter:
        if len(self._adapters) > FEW_ADAPTERS:
            loaded = self._engine.loaded_adapters()
            self._adapters = {id: kept for id, kept in self._adapters.items() if id in loaded}
        if self._engine.adapts_encoder:
            self._are_embeddings_old |= self._has_embeddings
        adapter = _Adapter(None, _stamps(wanted.lora_path))
        self._adapters[wanted.lora_int_id] = adapter
        return adapter

    def _review_adapters(self, can_read: bool) -> None:
        """A worker may drop an adapter at any time, and then loads whatever is in its folder."""
        in_use = {r.lora_request for r in self._unfinished() if r.lora_request}
        for wanted in in_use:
            adapter = self._adapters.get(wanted.lora_int_id) or self._note_files(wanted)
            files = _stamps(wanted.lora_path)
            if adapter.files is None or (wanted.load_inplace and files != adapter.files):
                adapter = self._note_files(wanted)
            if files and files != adapter.files:  # With none, it could not be loaded again.
                if adapter.digest:
                    logger.warning(
                        "the files of adapter '%s' have changed since it was loaded, so its "
                        "requests use no cache until it is loaded again",
                        printable(wanted.lora_name),
                    )
                adapter.digest = None
            elif adapter.digest is None and can_read and self._has_room_for(wanted, in_use):
                adapter.digest = self._engine.sum_adapter(wanted)

    def _has_room_for(self, wanted: LoRARequest, in_use: set[LoRARequest]) -> bool:
        """Reading it loads it, which must not push out one that a request is running with."""
        running = {request.lora_request for request in self._begun()} - {None}
        read = {a for a in in_use if (known := self._adapters.get(a.lora_int_id)) and known.digest}
        return wanted in running or len(running | read) < self._engine.room_for_adapters


def _stamps(folder: str) -> set[Stamp]:
    with suppress(OSError):
        return {stamp(file) for file in Path(folder).expanduser().glob("adapter_*")}
    return set()
