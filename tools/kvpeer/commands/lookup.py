"""`kvpeer lookup`: ask a peer which keys it holds. Nothing is moved, and nothing stays pinned."""

from typing import TYPE_CHECKING, Annotated

import typer

from kvpeer.client.vllm_keys import VllmFlags
from kvpeer.console import BadInput, finish
from kvpeer.flags import GivenSettings, Json, KeyFlags, Timeout, with_settings
from p2p.core.reasons import Reason

if TYPE_CHECKING:
    from kvpeer.client.peers import Deadline
    from tiering import Tier

PIECE_KEYS = 16_384


@with_settings
def lookup(
    peer: Annotated[str, typer.Argument(metavar="PEER", help="The peer, as HOST:PORT.")],
    *,
    named: KeyFlags,
    timeout: Timeout = None,
    as_json: Json = False,
    vllm: VllmFlags,
    settings: GivenSettings,
) -> None:
    """Say which blocks a peer holds.

    Exits with 0 for every block, 3 for some or none, 1 for a failure, and 2 for bad input.
    """
    from kvpeer.client.members import is_one_node
    from kvpeer.client.peers import Deadline, meet, open_tier, parse_peers, status_of
    from kvpeer.client.wanted import choose_model, read_wanted
    from p2p import PeerError

    if not is_one_node(peer) or "peers" in settings:
        raise BadInput("lookup asks one peer; name it as HOST:PORT")
    peers = parse_peers(peer)
    wanted = read_wanted(named, vllm)

    asked = wanted if isinstance(wanted, list) else []
    hits: list[bool] = []
    namespace = None
    deadline = Deadline(timeout)
    try:
        info, [address] = meet(peers, settings, deadline)
        layout, asked = choose_model(info, address, named.choice, wanted, settings)
        namespace = layout.namespace
        with open_tier(info, layout, address, 1, settings) as tier:
            hits = _ask(tier, address, asked, deadline)
        reason, detail = (Reason.COMPLETE if all(hits) else Reason.MISS), ""
    except PeerError as error:
        reason, detail = error.reason, str(error)

    held, leading = sum(hits), [*hits, False].index(False)
    report = {"requested": len(asked), "held": held, "leading": leading, "reason": reason}
    summary = f"{peers[0]} holds {held} of {len(asked)} blocks, with a leading run of {leading}"
    rest = {"detail": detail, "namespace": namespace, "hits": hits}
    finish({**report, **rest}, status_of(reason), summary, False, as_json)


def _ask(tier: "Tier", address: str, keys: list[bytes], deadline: "Deadline") -> list[bool]:
    from p2p import PeerError

    distinct = list(dict.fromkeys(keys))
    step = min(PIECE_KEYS, tier.settings.max_load_blocks)
    holds: dict[bytes, bool] = {}
    for start in range(0, len(distinct), step):
        piece = distinct[start : start + step]
        try:
            answer = tier.lookup(piece, address)
            result = answer.result(deadline.left_s(tier.settings.load_timeout_s))
        except TimeoutError:
            raise PeerError(Reason.TIMEOUT, f"no answer in time from {address}") from None
        if result.reason != Reason.COMPLETE:
            raise PeerError(result.reason, result.detail or address)
        holds.update(zip(piece, result.hits, strict=True))
    return [holds[key] for key in keys]
