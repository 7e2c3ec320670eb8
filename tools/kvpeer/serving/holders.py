"""`POST /holders`: a router asks how much of a prompt each node of the fleet holds."""

import hmac
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import msgspec

from kvpeer.client.choice import Choice
from kvpeer.client.vllm_keys import VllmFlags
from kvpeer.client.wanted import prompt_keys
from tiering.node.lookup import find_holders
from tiering.node.node import Node
from tiering.node.peering import RESET_TIMEOUT_S
from tiering.ranks.shard import slot_keys
from transports.admission import awaited, caller
from transports.sockets import End

MAX_TOKENS = 1 << 20
MAX_BODY_BYTES = 16 * MAX_TOKENS
MAX_VERSIONS = 4  # Of one model's weights, the latest first. A rollout has two.
PATIENCE_S = 0.1  # For a member. A request waits meanwhile, and a healthy one takes a millisecond.
TOKEN_PURPOSE = b"kvpeer holders"


class Question(msgspec.Struct, forbid_unknown_fields=True):
    model: str
    token_ids: Annotated[
        list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]], msgspec.Meta(max_length=MAX_TOKENS)
    ]
    salt: str | None = None


class Holder(msgspec.Struct):
    address: str
    model: str
    tokens: int


def token_for(secret: bytes) -> str:
    """It opens this route and nothing else, so a router never has the secret."""
    return hmac.digest(secret, TOKEN_PURPOSE, "sha256").hex()


class Holders:
    def __init__(self, node: Node) -> None:
        self._node, self._admission = node, node.peering.driver.link.admission
        self._headers = [f"Bearer {token_for(each)}".encode() for each in self._admission.secrets]

    def admits(self, own: End, other: End, authorization: str) -> bool:
        why = awaited(partial(self._admission.objection, caller(own, other)))
        given = authorization.encode(errors="replace")
        if self._headers and not any(hmac.compare_digest(given, h) for h in self._headers):
            why = why or "it lacks the token that goes with the secret"
        if why:
            self._admission.refused("in", f"{other[0]} for /holders", why)
        return not why

    def answer(self, question: Question) -> dict[str, object]:
        """Raises `Failure` for a model whose keys this node cannot derive."""
        node, rows, silent = self._node, list[Holder](), set[str]()
        models = node.models.by_id
        chosen = Choice(question.model).among((m.layout for m in models.values()), node.address)
        in_use = [layout for layout in chosen if models[layout.id].engines]
        asked = []
        for layout in (in_use or chosen)[:MAX_VERSIONS]:
            salt = question.salt or ""
            keys = prompt_keys(question.token_ids, salt, node.address, layout, VllmFlags())
            slots, _ = slot_keys(layout, keys)
            asked.append((layout, keys, find_holders(models[layout.id], slots, PATIENCE_S)))
        for layout, keys, found in asked:
            for address, hits in found.wait(RESET_TIMEOUT_S).items():
                if hits is None:
                    silent.add(address)
                else:
                    rows.append(Holder(address, layout.short_id, _tokens([*keys.values()], hits)))
        rows.sort(key=lambda row: -row.tokens)
        return {"holders": rows, "silent": sorted(silent)}


def _tokens(places: list[range], hits: Sequence[int]) -> int:
    """Those before the first block that it lacks. A block may take several slots."""
    lacked = (places[at * len(places) // len(hits)].start for at, hit in enumerate(hits) if not hit)
    return min(lacked, default=max((own.stop for own in places), default=0))
