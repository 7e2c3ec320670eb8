"""`kvpeer status`: what a live node says of itself."""

import json
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated

import typer

from kvpeer.console import BadInput, Failure, say
from kvpeer.flags import GivenSettings, Json, Timeout, with_settings
from p2p import PeerError, PeerInfo

WATCH_INTERVAL_S = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@with_settings
def status(
    peer: Annotated[str, typer.Argument(metavar="PEER", help="The node, as HOST:PORT.")],
    as_json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Ask again every second, until Ctrl-C.")
    ] = False,
    timeout: Timeout = None,
    *,
    settings: GivenSettings,
) -> None:
    """Show a live node: its identity, pool, peers, rounds and recent failures.

    Exits with 0 if the node answers, 1 if it does not, and 2 for bad input.
    """
    from kvpeer.peers import Deadline, meet, parse_peers

    if "://" in peer or len(peers := parse_peers(peer)) > 1 or "peers" in settings:
        raise BadInput("status asks one node; name it as HOST:PORT")

    def ask() -> PeerInfo | PeerError:
        try:
            return meet(peers, settings, Deadline(timeout))[0]
        except PeerError as error:
            return error

    if watch:
        # A shell starts background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            _watch(ask, as_json)
        return
    answer = ask()
    if as_json or isinstance(answer, PeerInfo):
        _show(answer, as_json)
    if isinstance(answer, PeerError):
        raise Failure(f"{answer.reason}: {answer}")


def _watch(ask: Callable[[], PeerInfo | PeerError], as_json: bool) -> None:
    """A node that stops answering is shown as such, and asked again."""
    while True:
        answer = ask()
        if not as_json:
            print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
        _show(answer, as_json)
        if isinstance(answer, PeerInfo) and answer.is_stock:
            return  # It has nothing that changes, and it logs every inquiry as an error.
        time.sleep(WATCH_INTERVAL_S)


def _show(answer: PeerInfo | PeerError, as_json: bool) -> None:
    from kvpeer.status_view import as_object, show

    if isinstance(answer, PeerError):
        ending = {"reason": answer.reason, "detail": str(answer)}
        say(json.dumps(ending) if as_json else f"{answer.reason}: {answer}")
    elif as_json:
        say(json.dumps(as_object(answer)))
    else:
        show(answer)
