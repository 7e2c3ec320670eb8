"""What a program can depend on, as a table of facts, and what differs between two such tables."""

import ast
import enum
import importlib
import inspect
import re
import sys
import textwrap
from pathlib import Path
from pkgutil import resolve_name

PACKAGES = ("kvpeer", "tiering", "p2p", "transports")
# What the docs teach from modules that have no `__all__`.
TAUGHT = {
    "tiering.staging": ["Staging", "HEAD_MAJOR", "TOKEN_MAJOR"],
    "tiering.metrics": ["register"],
}
# Users never call these constructors, which take private types.
MADE_FOR_USERS = {"Load", "Blocks", "Reservation", "Offer", "RankLoad"}
PROTOCOL_METHODS = {"__enter__", "__exit__", "__len__", "__getitem__", "__iter__", "__call__"}
REQUIRED = "required"


class Surface:
    def paths(self, in_vllm=False):
        """Each public name, where it is exported and where it is defined."""
        root = Path(importlib.import_module("tiering").__file__).parents[1]
        exports = {} if in_vllm else dict(TAUGHT)
        for source in [root / "transports", root / "p2p", root / "tiering", root / "tools/kvpeer"]:
            for file in source.rglob("*.py"):
                parts = file.relative_to(source.parent).with_suffix("").parts
                module = ".".join(parts).removesuffix(".__init__")
                is_wanted = module.startswith("tiering.vllm") == in_vllm
                is_wanted &= not module.startswith("tiering.sglang")
                if is_wanted and re.search(r"^__all__\b", file.read_text(), re.MULTILINE):
                    exports[module] = importlib.import_module(module).__all__
        return sorted(
            {
                f"{home}:{name}"
                for module, names in exports.items()
                for name in names
                for home in (module, _defining_module(module, name))
            }
        )

    def names(self, paths):
        facts = {}
        for path in paths:
            try:
                value = resolve_name(path)
            except (ImportError, AttributeError):
                continue
            facts |= describe(path, value)
        return facts

    def flags(self):
        from typer.main import get_command

        from kvpeer.cli import app

        top, facts = get_command(app), {}
        for name, command in {"": top, **top.commands}.items():
            needed = facts[f"kvpeer {name} needs"] = {"needs": []}
            positional = [p for p in command.params if p.param_type_name == "argument"]
            for flag in command.params:
                spellings = [*flag.opts, *flag.secondary_opts]
                if flag in positional:
                    spellings = [f"argument {positional.index(flag)}"]
                for spelling in spellings:
                    kind = "switch" if getattr(flag, "is_flag", False) else "value"
                    facts[f"kvpeer {name} {spelling}"] = f"{kind}, {_plain(flag.default or None)}"
                needed["needs"] += spellings[: flag.required]
        return facts

    def status_fields(self):
        from msgspec import inspect as types

        from p2p import Status

        def walk(path, kind):
            yield path, type(kind).__name__
            for field in getattr(kind, "fields", ()):
                yield from walk(f"{path}.{field.encode_name}", field.type)
            if hasattr(kind, "item_type"):
                yield from walk(f"{path}[]", kind.item_type)

        return dict(walk("status", types.type_info(Status)))

    def metrics(self):
        from tiering.metrics import METRICS

        return {metric.name: f"{metric.kind} by {metric.labels}" for metric in METRICS}


def describe(path, value):
    if inspect.isroutine(value):
        return {path: _signature(value)}
    if not inspect.isclass(value):
        return {path: _plain(value)}
    if issubclass(value, enum.Enum):
        return {f"{path}.{name}": _plain(m.value) for name, m in value.__members__.items()}
    ours = [base for base in value.__mro__ if base.__module__.partition(".")[0] in PACKAGES]
    facts = {
        path: "class",
        f"{path}'s subclasses": {"needs": sorted(getattr(value, "__abstractmethods__", ()))},
    }
    for base in value.__mro__[1:]:
        if issubclass(base, BaseException):
            facts[f"{path} is caught as {base.__name__}"] = True
    has_own_constructor = hasattr(value, "__struct_fields__") or any(
        "__init__" in vars(base) for base in ours
    )
    if has_own_constructor and value.__name__ not in MADE_FOR_USERS:
        facts[f"{path}()"] = _signature(value)
    for base in ours:
        for name in {*vars(base), *vars(base).get("__annotations__", ()), *_assigned(base)}:
            if not name.startswith("_") or name in PROTOCOL_METHODS:
                member = getattr(value, name, None)
                is_method = inspect.isfunction(member) or inspect.ismethod(member)
                facts[f"{path}.{name}"] = _signature(member) if is_method else "attribute"
    return facts


def breaks(old, new):
    """A line for each fact of `old` that a program can no longer count on."""
    assert old, "nothing was compared"
    return [
        f"{name}: was {was}, is {new.get(name, 'gone')}"
        for name, was in old.items()
        if name not in new or not _still_holds(was, new[name])
    ]


def _still_holds(was, now):
    if not (isinstance(was, dict) and isinstance(now, dict)):
        return was == now
    if "needs" in was:
        return set(now["needs"]) <= set(was["needs"])
    return (
        now["positional"][: len(was["positional"])] == was["positional"]
        and set(was["accepts"]) <= set(now["accepts"])
        and all(
            now["defaults"].get(name) == default
            for name, default in was["defaults"].items()
            if default != REQUIRED
        )
        and all(
            was["defaults"].get(name) == REQUIRED
            for name, default in now["defaults"].items()
            if default == REQUIRED
        )
    )


def _signature(function):
    positional, accepts, defaults = [], [], {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            accepts.append(parameter.kind.description)
            continue
        if parameter.kind != parameter.KEYWORD_ONLY:
            positional.append(name)
        if parameter.kind != parameter.POSITIONAL_ONLY:
            accepts.append(name)
        is_required = parameter.default is parameter.empty
        defaults[name] = REQUIRED if is_required else _plain(parameter.default)
    return {"positional": positional, "accepts": accepts, "defaults": defaults}


def _plain(value):
    if isinstance(value, tuple):
        return f"({', '.join(map(_plain, value))})"
    return repr(value) if isinstance(value, str | bytes | int | float | None) else "an object"


def _assigned(cls):
    """The attributes that its methods set, which the class itself does not show."""
    for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls)))):
        is_stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_stored and ast.unparse(node.value) == "self":
            yield node.attr


def _defining_module(module, name):
    """Follows imports, since a constant or an alias does not know where it is from."""
    importlib.import_module(module)
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ImportFrom) and name in [alias.name for alias in node.names]:
            return _defining_module(node.module, name)
    return module
