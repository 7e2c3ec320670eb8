"""SGLang's own server, from its CUDA wheel, on a CPU. Only the device's two copies are replaced."""

import atexit
import multiprocessing
import os
import sys
from pathlib import Path

import torch

from kvpeer.lab.sglang_host import run_without_gpu

os.environ.update(OMP_NUM_THREADS="1", TORCH_COMPILE_DISABLE="1")
os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"  # SGLang runs ninja.
run_without_gpu()

from sglang.launch_server import prepare_server_args, run_server  # noqa: E402
from sglang.srt.entrypoints import http_server  # noqa: E402, F401  So that each fork has it.
from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash  # noqa: E402, F401
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost  # noqa: E402
from sglang.srt.models.llama import LlamaForCausalLM  # noqa: E402
from sglang.srt.models.registry import ModelRegistry  # noqa: E402


def serve(flags):
    ModelRegistry.models["LlamaForCausalLM"] = LlamaForCausalLM
    MHATokenToKVPoolHost.load_to_device_per_layer = _to_device
    MHATokenToKVPoolHost.backup_from_device_all_layer = _to_host
    torch.Tensor.pin_memory = lambda tensor: tensor  # Its adapters pin memory, even on a CPU.
    torch.tensor, torch.zeros = map(_unpinned, (torch.tensor, torch.zeros))
    # Its children inherit these changes, and the imports, by being forked.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *arguments, **options: None
    multiprocessing.Process.run = _run_as_if_spawned
    run_server(prepare_server_args(flags))


def _unpinned(make):
    return lambda *arguments, pin_memory=False, **options: make(*arguments, **options)


def _run_as_if_spawned(process, run=multiprocessing.Process.run):
    """A spawned child ends through `atexit`, which a forked one skips."""
    atexit._clear()
    run(process)
    atexit._run_exitfuncs()


def _rows(pool, layer, tokens):
    if pool.layout == "page_first_direct":
        return tokens // pool.page_size, layer, tokens % pool.page_size
    return (layer, tokens) if pool.layout == "layer_first" else (tokens, layer)


def _to_device(pool, device_pool, host, device, layer, io_backend, is_draft=False):
    pool.device_k_buffers[layer][device] = pool.k_buffer[_rows(pool, layer, host)]
    pool.device_v_buffers[layer][device] = pool.v_buffer[_rows(pool, layer, host)]


def _to_host(pool, device_pool, host, device, io_backend):
    for layer in range(pool.layer_num):
        pool.k_buffer[_rows(pool, layer, host)] = pool.device_k_buffers[layer][device]
        pool.v_buffer[_rows(pool, layer, host)] = pool.device_v_buffers[layer][device]
