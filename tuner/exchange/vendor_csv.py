"""Reads AITER's and TunableOp's CSVs. They name vendor kernels, so only their shapes are taken."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from tuner.core import registry
from tuner.core.dtypes import FLOATS, SHAPE_DTYPES
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Flag, dtype_field
from tuner.exchange.csv_rows import Row, rows_from, split_lines, whole_number
from tuner.exchange.files import Content, NotApplicable
from tuner.kernels.quant.scheme import FP8_BLOCK, FP8_CHANNEL, FP8_TENSOR, UNQUANTIZED

_T = TypeVar("_T")

_GEMM_COLUMNS = ("m", "n", "k")
_MOE_COLUMNS = {
    "token": "m",
    "model_dim": "k",
    "inter_dim": "n",
    "expert": "experts",
    "topk": "top_k",
}
_MOE_SCHEMES = {
    "no": UNQUANTIZED,
    "per_tensor": FP8_TENSOR,
    "per_token": FP8_CHANNEL,
    "per_1x128": FP8_BLOCK,
    "per_128x128": FP8_BLOCK,
}
_MOE_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "swiglu": "swigluoai_uninterleave"}
# AITER's files for quantized GEMMs tell their scheme only in their names.
_GEMM_SCHEMES = {"a4w4": None, "blockscale": FP8_BLOCK, "a8w8": FP8_CHANNEL}

_OPERATOR = re.compile(r"([a-z]*gemm[a-z]*)tunableop_(\w+)_([nt]{2})")
_PROBLEM = re.compile(r"[nt]{2}_([0-9]+)_([0-9]+)_([0-9]+)(_\w+)?")


def read(text: str, content: Content) -> None:
    lines = split_lines(text)
    if rows := rows_from(lines, _is_aiter_header):
        _read_aiter(rows, content)
    elif rows := rows_from(lines, _is_tunableop_row):
        _read_tunableop(rows, content)
    if content.shapes or (content.skipped and not content.faults):
        return
    if "\0" in text:
        raise BadInput("it is not text in a known encoding; save it as UTF-8")
    if rows is None:
        raise BadInput(
            "it is none of tuner's, vLLM's or SGLang's JSON files, has no header of AITER's "
            f"(M, N, K or {', '.join(_MOE_COLUMNS)}), and no row of TunableOp's"
        )
    raise BadInput(next(iter(content.faults), "it lists no shapes, so it may be truncated"))


def _add(content: Content, kernel: str, fields: Mapping[str, Any]) -> None:
    tunable = registry.find(kernel)
    content.shapes.append((tunable, tunable.shape(fields)))


def _names(cells: list[str]) -> list[str]:
    return ["_".join(cell.replace("-", " ").split()) for cell in cells]


def _is_aiter_header(cells: list[str]) -> bool:
    names = set(_names(cells))
    return names.issuperset(_GEMM_COLUMNS) or names.issuperset(_MOE_COLUMNS)


def _read_aiter(rows: Iterator[Row], content: Content) -> None:
    header: list[str] = []
    for row in rows:
        if _is_aiter_header(row.cells):  # again where tables were joined
            header = _names(row.cells)
            if twice := [
                name for name in (*_GEMM_COLUMNS, *_MOE_COLUMNS) if header.count(name) > 1
            ]:
                raise BadInput(f"the column {twice[0]} appears twice")
            # A spreadsheet may drop empty cells at the end of a row, such as those of `_tag`.
            needed = max(i + 1 for i, name in enumerate(header) if name[:1] not in ("", "_"))
            continue
        with content.entry(f"line {row.line}"):
            if row.problem or len(row.cells) < needed:
                there = f"{len(row.cells)} of {len(header)} columns are there"
                raise BadInput(row.problem or f"it is truncated: {there}")
            if any(row.cells[len(header) :]):
                raise BadInput(f"it has {len(row.cells)} columns, and the header {len(header)}")
            cells = dict(zip(header, row.cells, strict=False))
            if _MOE_COLUMNS.keys() <= cells.keys():
                _add(content, "moe", _aiter_moe(cells))
            else:
                _add(content, "linear", _aiter_gemm(cells, content.path.name.lower()))


def _aiter_gemm(cells: Mapping[str, str], file_name: str) -> dict[str, Any]:
    sizes = {name: whole_number(name.upper(), cells[name]) for name in _GEMM_COLUMNS}
    if whole_number("B", cells.get("b") or "1") > 1:
        raise NotApplicable("tuner has no batched GEMM")
    word = next((word for word in _GEMM_SCHEMES if word in file_name), "")
    if (scheme := _GEMM_SCHEMES.get(word)) is None and word:
        raise NotApplicable(f"tuner has no kernel for {word}")
    stated = cells.get("q_dtype_w") or cells.get("dtype")
    if (operands := _dtype(stated or ("fp8" if scheme else "bf16"))) in FLOATS:
        return {**sizes, "dtype": operands}
    scheme = scheme or (FP8_CHANNEL if "q_dtype_w" in cells else FP8_TENSOR)
    return {**sizes, "dtype": _dtype(cells.get("outdtype") or "bf16"), "quant": scheme.name}


def _aiter_moe(cells: Mapping[str, str]) -> dict[str, Any]:
    sizes = {ours: whole_number(theirs, cells[theirs]) for theirs, ours in _MOE_COLUMNS.items()}
    dtype = _dtype(cells.get("dtype") or "bf16")
    weights = _dtype(cells.get("q_dtype_w") or dtype)
    scheme = _known(_MOE_SCHEMES, "q_type", cells.get("q_type") or "no")
    if (weights not in FLOATS) != scheme.is_quantized:
        raise NotApplicable(f"tuner has no kernel for {weights} weights as {scheme.name}")
    activation = _known(_MOE_ACTIVATIONS, "act_type", cells.get("act_type") or "silu")
    if not Flag("use_g1u1").parse(re.sub(r"[.,]0+$", "", cells.get("use_g1u1") or "1")):
        activation += "_no_mul"
    return {**sizes, "dtype": dtype, "quant": scheme.name, "activation": activation}


def _known(words: Mapping[str, _T], column: str, cell: str) -> _T:
    """`cell` is a member of one of AITER's enums, such as QuantType.No."""
    if (word := words.get(cell.rpartition(".")[2])) is None:
        raise NotApplicable(f"tuner has no kernel for the {column} {quoted(cell)}")
    return word


def _dtype(cell: str) -> str:
    try:
        return dtype_field(words=SHAPE_DTYPES).parse(cell.removeprefix("dtypes."))
    except BadInput:
        raise NotApplicable(f"tuner has no kernel for the dtype {quoted(cell)}") from None


def _is_tunableop_row(cells: list[str]) -> bool:
    return any(cell == "validator" or _OPERATOR.fullmatch(cell) for cell in cells[:2])


def _read_tunableop(rows: Iterator[Row], content: Content) -> None:
    """A row has the operator and its sizes, and once it is tuned also a kernel and a time."""
    has_results = False
    for row in rows:
        cells = [cell for cell in row.cells if cell]
        if not (is_validator := cells[:1] == ["validator"]):
            with content.entry(f"line {row.line}"):
                if len(cells) < (4 if has_results else 2):
                    cut = f"it is truncated, or no row of TunableOp's: {quoted(','.join(cells))}"
                    raise BadInput(row.problem or cut)
                _add(content, "linear", _tunableop_gemm(*cells[:2]))
                has_results |= len(cells) > 3
        has_results |= is_validator


def _tunableop_gemm(operator_text: str, problem_text: str) -> dict[str, Any]:
    operator, problem = _OPERATOR.fullmatch(operator_text), _PROBLEM.fullmatch(problem_text)
    if not operator or not problem:
        raise BadInput(f"{quoted(f'{operator_text},{problem_text}')} is no GEMM of TunableOp's")
    kind, types, layout = operator.groups()
    if "batched" in kind:
        raise NotApplicable("tuner has no batched GEMM")
    if layout != "tn":
        raise NotApplicable(f"the layout {layout.upper()} is not that of a linear layer")
    # BLAS is column-major, so x @ w.T is listed with the rows of w first.
    sizes = dict(zip(("n", "m", "k"), problem.groups(), strict=False))
    if kind != "scaledgemm":
        return {**sizes, "dtype": _dtype(types)}
    if "e5m2" in types or "float8" not in types:
        raise NotApplicable(f"tuner has no kernel for the dtypes {quoted(types)}")
    result = re.sub(r"float8_[a-z0-9]+_?", "", types) or "bf16"
    scheme = FP8_CHANNEL if "_rw_1" in problem_text else FP8_TENSOR
    return {**sizes, "dtype": _dtype(result), "quant": scheme.name}
