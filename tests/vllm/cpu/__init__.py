"""A vLLM plug-in that lets the official wheel, which is built for CUDA, run on a CPU.

It covers full attention and greedy sampling, with adapters and several ranks. The scheduler, the
offloading connector, its worker and the tiers are left as they are.
"""

from pathlib import Path

ENTRY_POINTS = f"""\
[vllm.platform_plugins]
plain_cpu = {__name__}:name_platform
[vllm.general_plugins]
plain_cpu = {__name__}:install
"""


def variables_to_load_plugin(folder):
    """vLLM finds plug-ins by their metadata, which this writes into `folder`."""
    metadata = folder / "plain_cpu-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: plain-cpu\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS)
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[3]}"}


def name_platform():
    return f"{__name__}.platform.PlainCpuPlatform"


def install():
    from tests.vllm.cpu import kernels, offload

    kernels.install()
    offload.install()
