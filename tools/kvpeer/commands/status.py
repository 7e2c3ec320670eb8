"""`kvpeer status`: what a live node says of itself, or every member of a fleet."""

import json
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, TypeGuard

import typer

from kvpeer.client.choice import Choice
from kvpeer.console import BadInput, Failure, Status, say
from kvpeer.flags import GivenSettings, Json, ModelName, Namespace, Timeout, with_settings
from p2p import PeerError, PeerInfo

# What one node said, or why nobody could be asked, or what each member of a fleet said.
Reading = PeerInfo | PeerError | dict[str, PeerInfo | PeerError]

WATCH_INTERVAL_S = 1.0
MEMBER_TIMEOUT_S = 3.0  # Four stall timeouts. One frozen member holds up the table this long.
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


@with_settings
def status(
    fleet: Annotated[
        str,
        typer.Argument(
            metavar="PEER",
            help="A node, as HOST:PORT, or HOST:PORT,... or dns://... or redis://...",
        ),
    ],
    as_json: Json = False,
    watch: Annotated[
        bool, typer.Option("--watch", help="Ask again every second, until Ctrl-C.")
    ] = False,
    model: ModelName = None,
    namespace: Namespace = None,
    timeout: Timeout = None,
    *,
    settings: GivenSettings,
) -> None:
    """Show a live node, or a row for each member of a fleet, and what the cache has saved.

    Exits with 0 if all answer, 3 if only some do, 1 if none does, and 2 for bad input.
    """
    from kvpeer.client.members import is_one_node

    if "peers" in settings:
        raise BadInput("name the fleet as PEER, not with --peers")
    if is_one_node(fleet):
        readings = _read_node(fleet, settings, timeout)
    else:
        settings = {"peer_timeout_s": timeout or MEMBER_TIMEOUT_S, **settings}
        readings = _read_fleet(fleet, settings, timeout)
    readings = (_only(Choice(model, namespace), reading) for reading in readings)

    if watch:
        # A shell starts background jobs with SIGINT ignored.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            _watch(readings, as_json)
        return
    reading = next(readings)
    if as_json or not isinstance(reading, PeerError):
        _show(reading, as_json)
    if isinstance(reading, PeerError):
        raise Failure(f"{reading.reason}: {reading}")
    if not isinstance(reading, PeerInfo):
        is_up = [isinstance(answer, PeerInfo) for answer in reading.values()]
        if not any(is_up):
            raise Failure("no member answered")
        if not all(is_up):
            raise typer.Exit(Status.PARTIAL)


def _read_node(peer: str, settings: GivenSettings, timeout_s: float | None) -> Iterator[Reading]:
    from kvpeer.client.peers import Deadline, meet, parse_peers

    peers = parse_peers(peer)
    while True:
        try:
            yield meet(peers, settings, Deadline(timeout_s))[0]
        except PeerError as error:
            yield error


def _read_fleet(fleet: str, settings: GivenSettings, timeout_s: float | None) -> Iterator[Reading]:
    """The fleet is listed again for each reading, since members come and go."""
    from kvpeer.client.members import list_members
    from kvpeer.client.peers import Deadline, ask_all

    stock: dict[str, PeerInfo] = {}
    while True:
        try:
            members = list_members(fleet)
        except PeerError as error:
            yield error
            continue
        asked = [member for member in members if member not in stock]
        fresh = ask_all(asked, settings, Deadline(timeout_s))
        answers = {member: stock.get(member) or fresh[member] for member in members}
        stock = {member: answer for member, answer in answers.items() if _is_stock(answer)}
        yield answers


def _only(choice: Choice, reading: Reading) -> Reading:
    for answer in reading.values() if isinstance(reading, dict) else [reading]:
        if isinstance(answer, PeerInfo) and answer.status:
            answer.status.models = [m for m in answer.status.models if m.layout in choice]
    return reading


def _is_stock(reading: Reading) -> TypeGuard[PeerInfo]:
    """A stock peer is asked once. It has nothing that changes, and logs an inquiry as an error."""
    return isinstance(reading, PeerInfo) and reading.is_stock


def _watch(readings: Iterator[Reading], as_json: bool) -> None:
    """A node that stops answering is shown as such, and asked again."""
    for reading in readings:
        if not as_json:
            print(_CLEAR_SCREEN if sys.stdout.isatty() else "\n", end="")
        _show(reading, as_json)
        if _is_stock(reading):
            return
        time.sleep(WATCH_INTERVAL_S)


def _show(reading: Reading, as_json: bool) -> None:
    from kvpeer.views import fleet_view, node_view

    if isinstance(reading, PeerInfo | PeerError):
        if as_json:
            say(json.dumps(node_view.as_object(reading)))
        else:
            node_view.show(reading)
    elif as_json:
        say(json.dumps(fleet_view.as_object(reading)))
    else:
        fleet_view.show(reading)
