"""A config file: TOML whose names are those of the settings, and of `serve`'s own flags."""

import tomllib
from pathlib import Path
from typing import Any

from kvpeer.console import BadInput
from kvpeer.files.textfile import read_pieces
from p2p.core.settings import Settings

MAX_BYTES = 1 << 20
OF_SERVE = ("capacity", "socket", "socket_mode", "metrics", "log_format", "log_level")
COMMANDS = "commands"  # A table of settings for the other commands, which win over the node's.
# A command that runs beside a node must not take its address.
_OWN_ADDRESS = ("listen", "advertise")
_PATHS = ("socket", "disk", "secret_file")


def read_config(path: Path, is_for_serve: bool) -> dict[str, Any]:
    """The values for one command's flags. All of the file is checked, whichever that is."""
    try:
        values = tomllib.loads("".join(read_pieces(path, MAX_BYTES)))
        if not isinstance(of_commands := values.pop(COMMANDS, {}), dict):
            raise ValueError(f"{COMMANDS!r} must be a table, written as [{COMMANDS}]")
        settings = {name: value for name, value in values.items() if name not in OF_SERVE}
        Settings.parse(settings, also_known=OF_SERVE)
        Settings.parse(of_commands)
        for name in values.keys() & OF_SERVE:
            if type(values[name]) is not str and (name, type(values[name])) != ("capacity", int):
                raise ValueError(f"bad setting {name!r}: expected text in quotes")
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: {error}") from None
    if not is_for_serve:
        values = {name: v for name, v in settings.items() if name not in _OWN_ADDRESS} | of_commands
    return {name: _beside(path, v) if name in _PATHS else v for name, v in values.items()}


def _beside(config: Path, value: object) -> object:
    """A relative path starts at the file's folder, wherever the command is run."""
    if isinstance(value, list):
        return [_beside(config, each) for each in value]
    try:
        return str(config.parent / Path(str(value)).expanduser())
    except RuntimeError:
        raise BadInput(f"{config}: there is no home folder for {value!r}") from None
