"""MFMA and WMMA: D = A @ B + C on square tiles, whatever EXEC is.

A wave's lanes form groups as wide as the tile. Lane i of a group holds a part of row i of A, the
same part of column i of B, and some rows of column i of C and D.
"""

from functools import partial

import numpy as np

from support.amdgcn.faults import BadOperand
from support.amdgcn.formats import F16, F32, U16, U32, fp8_of, from_bf16
from support.amdgcn.waves import read_bytes, reader

# The row of D in each register of each group of lanes, by generation.
_RESULT_ROWS = {
    9: lambda register, group, groups: 4 * (register // 4 * groups + group) + register % 4,
    11: lambda register, group, groups: 2 * register + group,
    12: lambda register, group, groups: 8 * group + register,
}

_ELEMENTS = {  # from bytes
    "f32": lambda data, arch: data.view(F32),
    "f16": lambda data, arch: data.view(F16).astype(F32),
    "bf16": lambda data, arch: from_bf16(data.view(U16)),
    "fp8": lambda data, arch: fp8_of(arch).decode(data),
}

_INSTRUCTIONS = {  # the tile's side, its depth, and the elements of A and B
    # CDNA 2
    "v_mfma_f32_16x16x4f32": (16, 4, "f32"),
    "v_mfma_f32_32x32x2f32": (32, 2, "f32"),
    "v_mfma_f32_16x16x16f16": (16, 16, "f16"),
    "v_mfma_f32_32x32x8f16": (32, 8, "f16"),
    "v_mfma_f32_16x16x16bf16_1k": (16, 16, "bf16"),
    "v_mfma_f32_32x32x8bf16_1k": (32, 8, "bf16"),
    # CDNA 3
    "v_mfma_f32_16x16x4_f32": (16, 4, "f32"),
    "v_mfma_f32_32x32x2_f32": (32, 2, "f32"),
    "v_mfma_f32_16x16x16_f16": (16, 16, "f16"),
    "v_mfma_f32_32x32x8_f16": (32, 8, "f16"),
    "v_mfma_f32_16x16x16_bf16": (16, 16, "bf16"),
    "v_mfma_f32_32x32x8_bf16": (32, 8, "bf16"),
    "v_mfma_f32_16x16x32_fp8_fp8": (16, 32, "fp8"),
    "v_mfma_f32_32x32x16_fp8_fp8": (32, 16, "fp8"),
    # CDNA 4. Without cbsz and blgp, f8f6f4 multiplies e4m3.
    "v_mfma_f32_16x16x32_f16": (16, 32, "f16"),
    "v_mfma_f32_32x32x16_f16": (32, 16, "f16"),
    "v_mfma_f32_16x16x32_bf16": (16, 32, "bf16"),
    "v_mfma_f32_32x32x16_bf16": (32, 16, "bf16"),
    "v_mfma_f32_16x16x128_f8f6f4": (16, 128, "fp8"),
    "v_mfma_f32_32x32x64_f8f6f4": (32, 64, "fp8"),
    # RDNA 3 and 4
    "v_wmma_f32_16x16x16_f16": (16, 16, "f16"),
    "v_wmma_f32_16x16x16_bf16": (16, 16, "bf16"),
    "v_wmma_f32_16x16x16_fp8_fp8": (16, 16, "fp8"),
}


def _multiply(side, depth, elements, instruction, kernel):
    instruction.allow()
    d, a, b, c = instruction.operands
    groups, lane, widen = kernel.wave_size // side, np.arange(kernel.wave_size), _ELEMENTS[elements]
    rows = _RESULT_ROWS[kernel.generation](np.arange(d.count)[:, None], lane // side, groups)
    places = rows * side + lane % side  # [register, lane]
    read_constant = reader(c, F32)

    def tile(waves, operand):
        """[wave, row of A or column of B, k]"""
        data = read_bytes(waves, operand)
        data = data.reshape(len(data), groups, side, -1)
        if kernel.generation == 11:  # where each group holds all of the tile
            if not np.array_equal(data[:, 0], data[:, 1]):
                raise BadOperand("the halves of the wave hold different tiles")
            return widen(data[:, 0], kernel.arch)
        return widen(data, kernel.arch).swapaxes(1, 2).reshape(-1, side, depth)

    def step(waves):
        product = tile(waves, a) @ tile(waves, b).swapaxes(1, 2)
        spread = product.reshape(len(product), -1).take(places, axis=1).swapaxes(0, 1)
        if c.kind == "v":
            spread += waves.v[c.value : c.value + c.count, waves.rows].view(F32)
        else:
            spread += read_constant(waves)
        waves.v[d.value : d.value + d.count, waves.rows] = spread.view(U32)

    return step


BINDERS = {name: partial(_multiply, *entry) for name, entry in _INSTRUCTIONS.items()}
