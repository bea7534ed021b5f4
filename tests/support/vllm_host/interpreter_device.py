"""vLLM's CPU platform, which claims to be a GPU wherever a kernel is chosen."""

import interpreter_operators  # noqa: F401
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import PlatformEnum


class InterpreterPlatform(CpuPlatform):
    _enum = PlatformEnum.UNSPECIFIED

    def is_cuda_alike(self):
        return True

    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        if attn_selector_config.head_size < 32 or attn_selector_config.use_mla:
            raise ValueError("No valid attention backend found")
        return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "interpreter_worker.InterpreterWorker"
        vllm_config.scheduler_config.async_scheduling = False
        if vllm_config.model_config is not None:
            vllm_config.model_config.disable_cascade_attn = True
