"""vLLM's own Triton MoE and block-fp8 GEMM as Tunables. Only workers import vLLM for them."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tuner.core.errors import BadInput
from tuner.core.fields import Count, OneOf, Shape, Size, dtype_field, next_power_of_two
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.core.tunable import Binary, Cost, Tunable
from tuner.devices.installed import package_folder
from tuner.integrations.vllm import int4_space
from tuner.kernels.gemm.tunable import TUNABLE as LINEAR
from tuner.kernels.moe.tunable import TUNABLE as MOE
from tuner.kernels.quant.packing import INT4_GROUPS
from tuner.kernels.quant.scheme import BLOCK, FP8_BLOCK, QUANT, scheme_of, weight_bytes
from tuner.kernels.runtime.options import vendor_axes, vendor_defaults

_BLOCKS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K")
_MAX_ACCUMULATORS = 128  # for each thread
_STARTS = (  # block_n, block_k in bytes, warps, stages
    (64, 256, 4, 4), (128, 256, 4, 3), (32, 512, 4, 3), (128, 128, 4, 4), (128, 128, 8, 4),
    (256, 128, 8, 4), (256, 128, 8, 3),
)  # fmt: skip


def vllm_folder() -> Path | None:
    return package_folder("vllm")


class VllmKernel(Tunable):
    """A config is what vLLM's config files hold for one token count."""

    files: Sequence[str]  # under vLLM's model_executor/layers

    @abstractmethod
    def rows(self, shape: Shape) -> int:
        """How many rows a weight matrix is multiplied with, on average."""

    @abstractmethod
    def launches(self) -> Any:
        """The module that calls vLLM."""

    def sources(self) -> Sequence[Path]:
        if (folder := vllm_folder()) is None:
            return []
        paths = (folder / "model_executor" / "layers" / name for name in self.files)
        return [path for path in paths if path.is_file()]

    def default(self, shape: Shape, target: Target) -> Config:
        """For `tuner lookup`. A server without a winner keeps vLLM's own choice."""
        return next(self._starts(shape, target), _config(target, 16, 64, 32, 4, 2))

    def incumbent(self, shape: Shape) -> Config:
        return Config(self.launches().own_choice(shape))

    def space(self, shape: Shape, target: Target) -> Space:
        rows, nvidia = self.rows(shape), target.vendor == "nvidia"
        max_block_m = next_power_of_two(4 * rows)
        axes: dict[str, Sequence[Any]] = {
            "BLOCK_SIZE_M": [m for m in (16, 32, 64, 128, 256) if m <= max(max_block_m, 16)][-4:],
            "BLOCK_SIZE_N": (32, 64, 128, 256),
            "BLOCK_SIZE_K": (32, 64, 128, 256),
            "GROUP_SIZE_M": (1, 8, 32) if rows > 16 else (1,),
            "num_warps": (2, 4, 8),
            "num_stages": (2, 3, 4, 5) if nvidia else (1, 2, 3),
            **vendor_axes(target),
        }
        starts = list(self._starts(shape, target))
        return Space(axes, lambda config: _fits(config, shape, target), starts)

    def problem(self, config: Config, shape: Shape, target: Target) -> str | None:
        if any(type(config.get(name)) is not int or config[name] < 1 for name in _BLOCKS):
            return f"the config needs {', '.join(_BLOCKS)}"
        if scheme_of(shape).quantizes_activations and target.chip.fp8 == "none":
            return f"{target.arch} cannot multiply fp8"
        return None

    def run(self, inputs: Any, config: Config) -> Any:
        return self.launches().run(inputs, config)

    def compile(self, shape: Shape, config: Config, target: Target, call: Any) -> list[Binary]:
        from tuner.integrations.vllm.offline import compile_launches

        return compile_launches(self.launches, shape, config, target)

    def _starts(self, shape: Shape, target: Target) -> Iterator[Config]:
        fitted_m = min(max(next_power_of_two(self.rows(shape)), 16), 128)
        for block_m in dict.fromkeys(
            (min(2 * fitted_m, 128) if self.rows(shape) > 8 else 16, fitted_m)
        ):
            for block_n, k_bytes, warps, stages in _STARTS:
                block_k = k_bytes // weight_bytes(shape)
                config = _config(target, block_m, block_n, block_k, warps, stages)
                if _fits(config, shape, target) and (block_m > 32) == (k_bytes == 128):
                    yield config


def _config(target: Target, m: int, n: int, k: int, warps: int, stages: int) -> Config:
    options = {"num_warps": warps, "num_stages": stages if target.vendor == "nvidia" else 2}
    blocks = dict(zip(_BLOCKS, (m, n, k), strict=True))
    return Config({**blocks, "GROUP_SIZE_M": 1, **options, **vendor_defaults(target)})


def _fits(config: Config, shape: Shape, target: Target) -> bool:
    m, n, k = (config[name] for name in _BLOCKS)
    block = scheme_of(shape).block
    buffers = config["num_stages"] - (target.chip.matrix not in ("wgmma", "tcgen05"))
    each_thread = m * n * (2 if block else 1) // (config["num_warps"] * target.chip.wave)
    return bool(
        (m + n) * k * weight_bytes(shape) * buffers <= target.chip.shared_bytes
        and 2 <= each_thread <= _MAX_ACCUMULATORS
        and (not block or k <= block)
    )


class VllmMoe(VllmKernel):
    """`fused_moe_kernel`, or for int4 `fused_moe_kernel_gptq_awq`."""

    name = "vllm-moe"
    fields = MOE.fields
    files = ("fused_moe/fused_moe.py",)

    def complete(self, shape: dict[str, Any]) -> None:
        MOE.complete(shape)
        if scheme_of(shape).is_packed and scheme_of(shape) not in INT4_GROUPS.values():
            raise BadInput(f"{self.name} does not tune vLLM's kernel for {shape['quant']}")
        # A rank's share of the experts may be fewer than a token has, and vLLM takes no other ids.
        shape["top_k"] = min(shape["top_k"], shape["experts"])

    def rows(self, shape: Shape) -> int:
        return max(int(shape["m"] * shape["top_k"] // shape["experts"]), 1)

    def default(self, shape: Shape, target: Target) -> Config:
        if scheme_of(shape).is_packed:
            return next(int4_space.starts(shape, self.rows(shape), target))
        return super().default(shape, target)

    def space(self, shape: Shape, target: Target) -> Space:
        space = super().space(shape, target)
        if scheme_of(shape).is_packed:
            return int4_space.narrowed(space, shape, self.rows(shape), target)
        return space

    def problem(self, config: Config, shape: Shape, target: Target) -> str | None:
        if scheme_of(shape).is_packed:
            return int4_space.problem(config, shape)
        return super().problem(config, shape, target)

    def variants(self, shape: Shape) -> Sequence[Shape]:
        return MOE.variants(shape)

    def launches(self) -> Any:
        from tuner.integrations.vllm import launch_moe

        return launch_moe

    def cost(self, shape: Shape) -> Cost:
        return MOE.cost(shape)

    def tolerance(self, shape: Shape) -> float:
        """vLLM rounds after each GEMM, the activation and the sum, and again in fp8 in between."""
        if scheme_of(shape).is_packed:  # each weight is rounded too
            return {"bf16": 1.2e-2, "fp16": 2e-3}[shape["dtype"]]
        if scheme_of(shape).is_quantized:
            return 1e-1
        return {"bf16": 1e-2, "fp16": 2e-3, "fp32": 5e-3}[shape["dtype"]]  # fp32 is TF32 there

    def inputs(self, shape: Shape, device: str) -> Any:
        return self.input_sets(shape, device, 1)[0]

    def input_sets(self, shape: Shape, device: str, count: int) -> list[Any]:
        # Importing vLLM can outlast a trial's time limit, and this step's is long.
        sets: list[Any] = self.launches().input_sets(shape, device, count)
        return sets

    def reference(self, inputs: Any) -> Any:
        return MOE.reference(self.launches().as_tuners(inputs))


class VllmLinear(VllmKernel):
    name = "vllm-linear"
    fields = (
        Count("m"),
        Size("n", least=1, most=2**24),
        Size("k", least=1, most=2**24),
        dtype_field(),
        OneOf("quant", words=(FP8_BLOCK.name,), default=FP8_BLOCK.name, aliases=QUANT.aliases),
    )
    files = ("quantization/utils/fp8_utils.py",)

    def rows(self, shape: Shape) -> int:
        return int(shape["m"])

    def problem(self, config: Config, shape: Shape, target: Target) -> str | None:
        if general := super().problem(config, shape, target):
            return general
        if BLOCK % config["BLOCK_SIZE_K"]:
            return f"BLOCK_SIZE_K must divide {BLOCK}, or a step would span two scales"
        return None

    def launches(self) -> Any:
        from tuner.integrations.vllm import launch_gemm

        return launch_gemm

    def cost(self, shape: Shape) -> Cost:
        return LINEAR.cost(shape)

    def tolerance(self, shape: Shape) -> float:
        return LINEAR.tolerance(shape)

    def inputs(self, shape: Shape, device: str) -> Any:
        return self.launches().inputs(shape, device)

    def reference(self, inputs: Any) -> Any:
        return LINEAR.reference({n: inputs[n] for n in ("x", "w", "x_scale", "w_scale")})


VLLM_MOE, VLLM_LINEAR = VllmMoe(), VllmLinear()
TUNABLES = {tunable.name: tunable for tunable in (VLLM_MOE, VLLM_LINEAR)}
