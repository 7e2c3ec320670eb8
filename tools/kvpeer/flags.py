"""Flags that subcommands share, including one for every field of `Settings`."""

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Annotated, Any, get_origin

import typer

from kvpeer.client.choice import Choice
from kvpeer.console import BadInput
from kvpeer.files.config import read_config
from p2p.core.settings import Settings, split_commas
from p2p.core.sizes import parse_size

GivenSettings = dict[str, Any]  # Only the settings that the user gave, ready for `Tier(**...)`.


def _check_timeout(seconds: float | None) -> float | None:
    if seconds is not None and not 0 < seconds <= 86_400:
        raise BadInput(f"--timeout must be more than 0 and at most 86400 seconds, not {seconds:g}")
    return seconds


Fleet = Annotated[
    str,
    typer.Argument(metavar="NODE|FLEET", help="HOST:PORT,... or dns://NAME:PORT or redis://..."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Salt = Annotated[
    str,
    typer.Option(metavar="TEXT", help="A tenant's salt: the cache_salt of its requests."),
]
Namespace = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Only the model that has this namespace in lookup --json, with any weights.",
    ),
]
ModelName = Annotated[
    str | None,
    typer.Option(
        "--model",
        metavar="NAME",
        help="Only this model, by its name or its id in `status`. Its name reads --prompt-file.",
    ),
]
Timeout = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS", callback=_check_timeout, help="A limit on all the waiting for peers."
    ),
]


@dataclass(frozen=True)
class KeyFlags:
    """Those that name some blocks."""

    keys: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A snapshot, or text with one hex key a line."),
    ] = None
    model: ModelName = None
    prompt_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="With --model, a prompt in place of --keys: text, or a request's JSON.",
        ),
    ] = None
    salt: Salt = ""
    namespace: Namespace = None

    @property
    def choice(self) -> Choice:
        return Choice(self.model, self.namespace, reads_prompt=self.prompt_file is not None)


# Each setting's placeholder and help. A setting that is missing here still gets its flag.
_HELP = {
    "listen": ("HOST:PORT", "Where to listen. Port 0 picks a free one."),
    "advertise": ("HOST:PORT", "The address that peers dial, if not the one listened on."),
    "peers": (
        "PEERS",
        "The fleet: HOST:PORT,... or dns://NAME:PORT or redis://... PORT may be a range, such as "
        "5710-5717 for eight data-parallel replicas.",
    ),
    "allow": ("LIST", "IPs and ranges to admit beside --peers, separated by commas."),
    "secret_file": ("FILE", "A file with the fleet's secret. Repeat it to accept others too."),
    "encrypt": (None, "With a secret, encrypt the blocks that go over TCP."),
    "stock_peers": (None, "Share with stock vLLM peers, which opens ports that admit anyone."),
    "data_port_offset": ("N", "How far above the port of --listen the one for blocks is."),
    "stall_timeout_s": ("SECONDS", "How long a peer may be silent during a load."),
    "load_timeout_s": ("SECONDS", "The limit on one load."),
    "handoff_timeout_s": ("SECONDS", "How long a hand-off waits for its other side."),
    "hold_timeout_s": ("SECONDS", "How long blocks are held for a client."),
    "drain_timeout_s": ("SECONDS", "How long abandoned writes are awaited before a fence."),
    "peer_timeout_s": ("SECONDS", "How long a peer may be silent before it is dropped."),
    "idle_timeout_s": ("SECONDS", "How long an unused session is kept."),
    "evacuate_timeout_s": ("SECONDS", "How long to give blocks to peers on stopping. 0 is off."),
    "disk": ("DIR", "A folder in which blocks outlast the pool, and the node."),
    "disk_capacity": ("SIZE", "How much of the blocks --disk may hold."),
    "max_age_s": ("SECONDS", "How long after it was computed a block may be served or kept."),
    "verify": (None, "Check blocks against their checksums."),
    "allow_cma": (None, "Allow direct copies between processes on one host."),
    "backends": ("LIST", "NIXL back ends, separated by commas."),
    "num_threads": ("N", "Threads that post NIXL's writes."),
    "max_peers": ("N", "The most sessions at once."),
    "max_load_blocks": ("N", "The most blocks in one load."),
    "max_queued_bytes": ("SIZE", "The most bytes queued for clients."),
    "prefill_tokens_per_s": ("RATE", "How fast the engine recomputes."),
    "failure_policy": ("recompute|fail", "What a failed hand-off tells the engine to do."),
}
_DEFAULTS = {name: getattr(Settings(), name) for name in Settings.__struct_fields__}


# The other commands take nearly every setting too, but their help shows only these.
_OF_EVERY_COMMAND = ("listen", "advertise", "allow", "secret_file", "encrypt")
_OF_A_LASTING_NODE = ("evacuate_timeout_s", "disk", "disk_capacity", "max_age_s")


def with_settings(command: Callable[..., None], is_lasting: bool = False) -> Callable[..., None]:
    """Give `command` a flag for each setting. It receives them as `settings: GivenSettings`.

    A keyword parameter whose type is a dataclass likewise stands for the flags among its fields.
    """
    declared = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in declared if is_dataclass(p.annotation)}
    names = [name for name in _DEFAULTS if is_lasting or name not in _OF_A_LASTING_NODE]

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        del arguments["config"]
        flags = {name: arguments.pop(name) for name in names}
        arguments = {name: _from_home(value) for name, value in arguments.items()}
        for name, group in groups.items():
            arguments[name] = group(**{p.name: arguments.pop(p.name) for p in _flags_of(group)})
        command(**arguments, settings=_parse_settings(flags))

    # Typer reads the flags from the signature.
    each = (_flags_of(p.annotation) if p.name in groups else [p] for p in declared)
    own = [p for flags in each for p in flags if p.name != "settings"]
    shown = names if is_lasting else _OF_EVERY_COMMAND
    parameters = [*own, _config(is_lasting), *(_parameter(n, n in shown) for n in names)]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _from_home(value: object) -> object:
    """No shell expands the ~ in --flag=~/path, or in a unit file."""
    if isinstance(value, list):
        return list(map(_from_home, value))
    return Path(os.path.expanduser(value)) if isinstance(value, Path) else value  # noqa: PTH111


def size_of(flag: str, text: str) -> int:
    """The bytes in a flag's value, such as 4GiB."""
    try:
        return parse_size(text)
    except ValueError as error:
        raise BadInput(f"{flag}: {error}") from None


def _flags_of(group: Any) -> list[inspect.Parameter]:
    fields = inspect.signature(group).parameters.values()
    return [p.replace(kind=p.KEYWORD_ONLY) for p in fields if get_origin(p.annotation) is Annotated]


def _config(is_for_serve: bool) -> inspect.Parameter:
    def use(context: typer.Context, path: Path | None) -> None:
        """Its values become the flags' defaults, so flags win."""
        values = read_config(path, is_for_serve) if path else {}
        for name, value in values.items():
            if _is_repeatable(name) and not isinstance(value, list):
                values[name] = [value]
        if not is_for_serve and (fleet := values.pop("peers", None)):
            values["fleet"] = ",".join(fleet)
        context.default_map = values

    text = "Read settings from this TOML file. Flags win over it."
    option = typer.Option(
        metavar="FILE", envvar="KVPEER_CONFIG", callback=use, is_eager=True, help=text
    )
    return _keyword("config", Annotated[Path | None, option])


def _is_repeatable(name: str) -> bool:
    return isinstance(_DEFAULTS.get(name), tuple) or name == "secret_file"


def _keyword(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _parameter(name: str, is_shown: bool) -> inspect.Parameter:
    default = _DEFAULTS[name]
    metavar, text = _HELP.get(name, (None, "See docs/settings.md."))
    kind: Any = str | None
    if isinstance(default, bool):
        kind, text = bool | None, f"{text}  [default: {'on' if default else 'off'}]"
    elif default and name != "listen":  # Subcommands differ in where they listen by default.
        text += f"  [default: {','.join(default) if isinstance(default, tuple) else default}]"
    if _is_repeatable(name):
        kind = list[str] | None  # A repeated flag adds to the list.
    option = typer.Option(metavar=metavar, help=text, show_default=False, hidden=not is_shown)
    return _keyword(name, Annotated[kind, option])


def _parse_settings(flags: dict[str, Any]) -> GivenSettings:
    given = {name: _value(name, flag) for name, flag in flags.items() if flag not in (None, [])}
    try:
        settings = Settings.parse(given)
    except ValueError as error:
        raise BadInput(str(error)) from None
    return {name: getattr(settings, name) for name in given}


def _value(name: str, flag: Any) -> object:
    if isinstance(flag, list) and name != "secret_file":
        text = ",".join(flag)
        if not split_commas(text):  # Most likely an unset variable.
            raise BadInput(f"--{name} is empty")
        return text
    return flag
