"""What tuner needs to know. The daemon imports this, so torch is imported only inside methods."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tuner import Config, Cost, Count, Size, Space, Target, Tunable, dtype_field

Shape = Mapping[str, Any]


class RmsNorm(Tunable):
    name = "rms_norm"
    fields = (Count("rows"), Size("width", least=1), dtype_field())

    def default(self, shape: Shape, target: Target) -> Config:
        return Config(block=256, num_warps=4)

    def space(self, shape: Shape, target: Target) -> Space:
        return Space(
            {"block": (64, 256, 1024, 4096), "num_warps": (1, 2, 4, 8)},
            keep=lambda config: config["block"] <= 4 * shape["width"],
        )

    def cost(self, shape: Shape) -> Cost:
        elements = shape["rows"] * shape["width"]
        return Cost(flops=3 * elements, bytes=2 * elements * (4 if shape["dtype"] == "fp32" else 2))

    def sources(self) -> list[Path]:
        return [Path(__file__).with_name("kernel.py")]

    def inputs(self, shape: Shape, device: str) -> Any:
        import torch

        dtype = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
        return torch.randn(shape["rows"], shape["width"], device=device).to(dtype[shape["dtype"]])

    def run(self, inputs: Any, config: Config) -> Any:
        from rms_norm.kernel import rms_norm

        return rms_norm(inputs, config)

    def reference(self, inputs: Any) -> Any:
        x = inputs.float()
        return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


RMS_NORM = RmsNorm()
