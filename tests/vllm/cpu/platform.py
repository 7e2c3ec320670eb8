from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum


class PlainCpuPlatform(CpuPlatform):
    @classmethod
    def get_cpu_architecture(cls):
        return CpuArchEnum.OTHER  # On x86, vLLM would pick a model runner that needs Triton.

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        super().check_and_update_config(config)
        if config.parallel_config.world_size == 1:
            config.parallel_config.distributed_executor_backend = "uni"  # One process fewer.
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
