"""The row strides that vLLM gives some weights on ROCm, so that those are what is tuned.

It spaces rows of a multiple of 512 bytes 256 bytes further apart, to spread them over the memory
channels. That changes a kernel's time, and its binary too if the tensor grows past 2 GiB.
"""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tuner.core.dtypes import nbytes
from tuner.core.target import Target
from tuner.devices.installed import package_folder
from tuner.kernels.runtime.plan import Operand

if TYPE_CHECKING:
    from torch import Tensor

_CONFLICTING_BYTES, _PAD_BYTES = 512, 256


class RowPadding(NamedTuple):
    switch: str  # vLLM's variable, which is on by default
    file: str  # names the switch in the releases that serve the padded weight

    def operand(self, dense: Operand, target: Target) -> Operand:
        *leading, columns = dense.shape
        conflicts = columns and nbytes(dense.dtype, columns) % _CONFLICTING_BYTES == 0
        if not (conflicts and target.vendor == "amd" and self._is_on()):
            return dense
        width = columns + _PAD_BYTES // nbytes(dense.dtype)
        return dense._replace(strides=Operand.dense(dense.dtype, *leading, width).strides)

    def tensor(self, dense: "Tensor") -> "Tensor":
        from tuner.kernels.runtime.tensors import operand_of, target_of

        given = operand_of(dense)
        if (served := self.operand(given, target_of(dense.device))) == given:
            return dense
        rows = dense.new_zeros(*given.shape[:-1], served.strides[-2])
        return rows[..., : given.shape[-1]].copy_(dense)

    def _is_on(self) -> bool:
        is_set = os.environ.get(self.switch, "1").strip() != "0"
        return is_set and self.switch in _source_of(package_folder("vllm"), self.file)


# Earlier releases pad experts too, but make them contiguous again in this file.
UNQUANTIZED_EXPERTS = RowPadding("VLLM_ROCM_MOE_PADDING", "fused_moe/oracle/unquantized.py")
FP8_PROJECTIONS = RowPadding("VLLM_ROCM_FP8_PADDING", "quantization/utils/fp8_utils.py")


@cache
def _source_of(vllm: Path | None, file: str) -> str:
    with suppress(OSError):
        return (vllm / "model_executor/layers" / file).read_text(errors="replace") if vllm else ""
    return ""
