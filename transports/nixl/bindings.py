"""Finds NIXL's raw bindings.

NIXL ships one variant per GPU stack, and two variants cannot share a process. The `nixl` package
chooses between them, so it is asked whenever that is cheap.
"""

import contextlib
import ctypes
import functools
import importlib
import importlib.util
import runpy
import sys
from pathlib import Path
from typing import Any

from transports.interfaces import RDMA_DEVICES, rdma_ports

# In the order that `nixl` tries them when it finds no CUDA.
_VARIANTS = ("nixl_cu13", "nixl_cu12", "nixl_rocm")
_REVEAL_CUDA_VERSION = ("torch", "cuda.bindings", "cupy")


@functools.cache
def load_bindings() -> Any:
    _load_system_verbs()
    bindings = importlib.import_module(f"{_choose_package()}._bindings")
    drivers = {link.resolve().name for link in RDMA_DEVICES.glob("*/device/driver")}
    if rdma_ports() and "mlx5_core" not in drivers:
        _prefer_system_verbs(Path(str(bindings.__file__)).parent)
    return bindings


def _load_system_verbs() -> None:
    """Before the first agent, or the process dies of SIGSEGV as it exits.

    NIXL's wheel has its own libnl, which UCX makes global. UCX's EFA module then loads the system's
    libibverbs and libnl, and that libnl enters itself in the tables of the first. At exit both take
    the same entries out. Loaded beforehand and privately, the system's copy keeps to its own.
    """
    with contextlib.suppress(OSError):  # Without it there is no second copy.
        ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_LOCAL)


def _prefer_system_verbs(package: Path) -> None:
    """The wheel's libibverbs knows only mlx5 cards, and cannot load the system's providers.

    UCX takes whichever copy is global. The wheel's libnl must be bound to itself before that.
    """
    with contextlib.suppress(OSError):
        for own in package.with_suffix(".libs").glob("libibverbs-*"):
            ctypes.CDLL(str(own), ctypes.RTLD_LOCAL)
        ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)


def _choose_package() -> str:
    for variant in _VARIANTS:
        if variant in sys.modules:
            return variant
    # `nixl` brings the CUDA variants to every machine, and prefers them even on an AMD one.
    if importlib.util.find_spec("nixl_rocm") and not _torch_build().get("cuda"):
        return "nixl_rocm"
    if _nixl_would_import_torch() or not importlib.util.find_spec("nixl"):
        for variant in _VARIANTS:
            if importlib.util.find_spec(variant):
                return variant
    return "nixl"


def _nixl_would_import_torch() -> bool:
    """It spends over a second on that, only to confirm that this torch has no CUDA."""
    if any(name in sys.modules for name in _REVEAL_CUDA_VERSION):
        return False
    build = _torch_build()
    return bool(build) and not build.get("cuda")


def _torch_build() -> dict[str, Any]:
    """What `torch.version` holds, without importing torch. Empty if there is no torch."""
    torch = importlib.util.find_spec("torch")
    if torch is None or torch.origin is None:
        return {}
    version_file = Path(torch.origin).with_name("version.py")
    return runpy.run_path(str(version_file)) if version_file.exists() else {}
