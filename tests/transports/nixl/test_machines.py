"""What kvpeer asks for on machines that these tests do not have: with RDMA, and with ROCm."""

import sys

import pytest

from p2p import Settings
from p2p.parts import data_interface
from transports import interfaces
from transports.nixl import bindings
from transports.nixl.options import AgentOptions, choose_rdma


@pytest.mark.parametrize(
    ("named", "loopback", "chosen"),
    [
        ("all", False, ("mlx5_0:1", "mlx5_2:1")),
        ("eth0,mlx5_2:1", True, ("mlx5_2:1",)),
        ("^mlx5_2", False, ("mlx5_0:1",)),
        ("eth0", False, ()),
        ("all", True, ()),
    ],
)
def test_which_rdma_ports_are_used(tmp_path, monkeypatch, named, loopback, chosen):
    for device, state in enumerate(["4: ACTIVE", "1: DOWN", "4: ACTIVE"]):
        (port := tmp_path / f"mlx5_{device}/ports/1").mkdir(parents=True)
        (port / "state").write_text(state)
    monkeypatch.setattr(interfaces, "RDMA_DEVICES", tmp_path)
    monkeypatch.setenv("UCX_NET_DEVICES", named)
    devices, why_none = choose_rdma(loopback)
    assert (devices, bool(why_none)) == (chosen, not chosen)


def test_rdma_ports_stay_usable_beside_the_interface(monkeypatch):
    options = AgentOptions(interface="eth0", rdma=("mlx5_0:1",))
    assert "device_list" not in options.ucx_settings()  # The environment has the last word.

    monkeypatch.delenv("UCX_NET_DEVICES")

    assert options.ucx_settings()["device_list"] == "eth0,mlx5_0:1,lo\0"


@pytest.mark.parametrize(
    ("listen", "advertise", "interface"),
    [
        ("127.0.0.2:0", None, "lo"),
        ("localhost:0", "192.0.2.77", "lo"),
        ("0.0.0.0:0", "192.0.2.77", None),
        ("0.0.0.0:0", "127.0.0.1", None),
    ],
)
def test_ucx_is_left_to_choose_when_no_interface_is_named(listen, advertise, interface):
    assert data_interface(Settings(listen=listen, advertise=advertise)) == interface


@pytest.mark.parametrize(("cuda", "package"), [(None, "nixl_rocm"), ("13.0", "nixl")])
def test_rocm_bindings_are_picked_unless_torch_is_for_cuda(tmp_path, monkeypatch, cuda, package):
    for name in ("nixl_rocm", "torch"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    (tmp_path / "torch" / "version.py").write_text(f"cuda = {cuda!r}")
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("torch", *bindings._VARIANTS):
        monkeypatch.delitem(sys.modules, name, raising=False)

    assert bindings._choose_package() == package
