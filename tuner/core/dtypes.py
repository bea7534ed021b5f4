"""The one table of element types, under the names that shapes and operands use."""

from typing import Literal, NamedTuple


class DType(NamedTuple):
    bits: int
    kind: Literal["float", "fp8", "index", "raw"]
    torch: str  # its name in `torch`
    triton: str  # its name in `triton.language`
    aliases: tuple[str, ...] = ()


DTYPES = {
    "bf16": DType(16, "float", "bfloat16", "bfloat16"),
    "fp16": DType(16, "float", "float16", "float16", ("half", "f16")),
    "fp32": DType(32, "float", "float32", "float32", ("float", "f32")),
    "fp8": DType(8, "fp8", "float8_e4m3fn", "float8e4nv", ("float8", "fp8_e4m3")),
    "fp8_fnuz": DType(8, "fp8", "float8_e4m3fnuz", "float8e4b8"),
    "i32": DType(32, "index", "int32", "int32"),
    "i64": DType(64, "index", "int64", "int64"),
    "u8": DType(8, "raw", "uint8", "uint8"),
}
FLOATS, FP8, INDICES = (
    tuple(name for name, dtype in DTYPES.items() if dtype.kind == kind)
    for kind in ("float", "fp8", "index")
)
# A shape does not say which fp8: that follows from the chip.
SHAPE_DTYPES = (*FLOATS, "fp8")
SPELLINGS = {
    spelled: "fp8" if name in FP8 else name
    for name in (*FLOATS, *FP8)
    for spelled in (DTYPES[name].torch, *DTYPES[name].aliases)
}


def nbytes(dtype: str, count: int = 1) -> int:
    """The size of `count` elements."""
    return (count * DTYPES[dtype].bits + 7) // 8
