"""Reads AITER's and TunableOp's CSVs. They name vendor kernels, so only their shapes are taken."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tuner.core import registry
from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Flag, dtype_field
from tuner.exchange.files import Content, NotApplicable
from tuner.exchange.sheets import Row, rows_from, whole_number

Found = tuple[str, dict[str, Any]]  # a kernel and its fields

_GEMM_COLUMNS = ("m", "n", "k")
_MOE_COLUMNS = {
    "token": "m",
    "model_dim": "k",
    "inter_dim": "n",
    "expert": "experts",
    "topk": "top_k",
}
_MOE_QUANTS = {
    "no": "none",
    "per_tensor": "fp8_tensor",
    "per_token": "fp8_channel",
    "per_1x128": "fp8_block",
    "per_128x128": "fp8_block",
}
_MOE_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "swiglu": "swigluoai_uninterleave"}
# AITER's files for quantized GEMMs tell their scheme only in their names.
_GEMM_QUANTS = {"a4w4": None, "blockscale": "fp8_block", "a8w8": "fp8_channel"}

_OPERATOR = re.compile(r"([a-z]*gemm[a-z]*)tunableop_(\w+)_([nt]{2})")
_PROBLEM = re.compile(r"[nt]{2}_([0-9]+)_([0-9]+)_([0-9]+)(_\w+)?")


def read(text: str, content: Content) -> None:
    if rows := rows_from(text, _is_aiter_header):
        _read_aiter(rows, content)
    elif rows := rows_from(text, _is_tunableop_row):
        _read_tunableop(rows, content)
    else:
        raise BadInput(
            "it is none of tuner's, vLLM's or SGLang's JSON files, has no header of AITER's "
            f"(M, N, K or {', '.join(_MOE_COLUMNS)}), and no row of TunableOp's"
        )
    if not content.shapes and not content.skipped:
        raise BadInput("it lists no shapes, so it may be truncated")


def _take(row: Row, find: Callable[[Row], Found], content: Content) -> None:
    try:
        kernel, fields = find(row)
        tunable = registry.find(kernel)
        content.shapes.append((tunable, tunable.shape(fields)))
    except NotApplicable as reason:
        content.skipped[str(reason)] += 1
    except BadInput as error:
        raise BadInput(f"line {row.line}: {error}") from None


def _names(cells: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell) for cell in cells]


def _is_aiter_header(cells: list[str]) -> bool:
    return any({*columns} <= {*_names(cells)} for columns in (_GEMM_COLUMNS, _MOE_COLUMNS))


def _read_aiter(rows: Iterator[Row], content: Content) -> None:
    header = _names(next(rows).cells)
    if twice := [name for name in (*_GEMM_COLUMNS, *_MOE_COLUMNS) if header.count(name) > 1]:
        raise BadInput(f"the column {twice[0]} appears twice")
    # A spreadsheet may drop empty cells at the end of a row, such as those of `_tag`.
    needed = max(index + 1 for index, name in enumerate(header) if name[:1] not in ("", "_"))

    def find(row: Row) -> Found:
        if len(row.cells) < needed:
            raise BadInput(f"it is truncated: {len(row.cells)} of {len(header)} columns are there")
        if any(row.cells[len(header) :]):
            raise BadInput(f"it has {len(row.cells)} columns, and the header {len(header)}")
        cells = dict(zip(header, row.cells, strict=False))
        is_moe = _MOE_COLUMNS.keys() <= cells.keys()
        return _aiter_moe(cells) if is_moe else _aiter_gemm(cells, content.path.name.lower())

    for row in rows:
        if _names(row.cells) != header:  # files that were joined repeat it
            _take(row, find, content)


def _aiter_gemm(cells: Mapping[str, str], file_name: str) -> Found:
    sizes = {name: whole_number(name.upper(), cells[name]) for name in _GEMM_COLUMNS}
    if whole_number("B", cells.get("b") or "1") > 1:
        raise NotApplicable("tuner has no batched GEMM")
    scheme = next((word for word in _GEMM_QUANTS if word in file_name), None)
    if scheme and not _GEMM_QUANTS[scheme]:
        raise NotApplicable(f"tuner has no kernel for {scheme}")
    stated = cells.get("q_dtype_w") or cells.get("dtype")
    if (operands := _dtype(stated or ("fp8" if scheme else "bf16"))) != "fp8":
        return "linear", {**sizes, "dtype": operands}
    unnamed = "fp8_channel" if "q_dtype_w" in cells else "fp8_tensor"
    quant = _GEMM_QUANTS[scheme] if scheme else unnamed
    return "linear", {**sizes, "dtype": _dtype(cells.get("outdtype") or "bf16"), "quant": quant}


def _aiter_moe(cells: Mapping[str, str]) -> Found:
    sizes = {ours: whole_number(theirs, cells[theirs]) for theirs, ours in _MOE_COLUMNS.items()}
    dtype = _dtype(cells.get("dtype") or "bf16")
    weights = _dtype(cells.get("q_dtype_w") or dtype)
    quant = _known(_MOE_QUANTS, "q_type", cells.get("q_type") or "no")
    if (weights == "fp8") != (quant != "none"):
        raise NotApplicable(f"tuner has no kernel for {weights} weights with the scales {quant}")
    activation = _known(_MOE_ACTIVATIONS, "act_type", cells.get("act_type") or "silu")
    if not Flag("use_g1u1").parse(re.sub(r"[.,]0+$", "", cells.get("use_g1u1") or "1")):
        activation += "_no_mul"
    return "moe", {**sizes, "dtype": dtype, "quant": quant, "activation": activation}


def _known(words: Mapping[str, str], column: str, cell: str) -> str:
    """`cell` is a member of one of AITER's enums, such as QuantType.No."""
    if (word := words.get(cell.rpartition(".")[2])) is None:
        raise NotApplicable(f"tuner has no kernel for the {column} {quoted(cell)}")
    return word


def _dtype(cell: str) -> str:
    try:
        return dtype_field(words=("bf16", "fp16", "fp32", "fp8")).parse(
            cell.removeprefix("dtypes.")
        )
    except BadInput:
        raise NotApplicable(f"tuner has no kernel for the dtype {quoted(cell)}") from None


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell]


def _is_tunableop_row(cells: list[str]) -> bool:
    return any(cell == "validator" or _OPERATOR.fullmatch(cell) for cell in cells[:2])


def _read_tunableop(rows: Iterator[Row], content: Content) -> None:
    """A row has the operator and its sizes, and once it is tuned also a kernel and a time."""
    has_results = False

    def find(row: Row) -> Found:
        cells = _filled(row.cells)
        if len(cells) < 4 if has_results else len(cells) < 2:
            raise BadInput(f"it is truncated, or no row of TunableOp's: {quoted(','.join(cells))}")
        return _tunableop_gemm(*cells[:2])

    for row in rows:
        cells = _filled(row.cells)
        if cells[0] != "validator":
            _take(row, find, content)
        has_results |= cells[0] == "validator" or len(cells) > 3


def _tunableop_gemm(operator_text: str, problem_text: str) -> Found:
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
        return "linear", {**sizes, "dtype": _dtype(types)}
    if "e5m2" in types or "float8" not in types:
        raise NotApplicable(f"tuner has no kernel for the dtypes {quoted(types)}")
    result = re.sub(r"float8_[a-z0-9]+_?", "", types) or "bf16"
    quant = "fp8_channel" if "_rw_1" in problem_text else "fp8_tensor"
    return "linear", {**sizes, "dtype": _dtype(result), "quant": quant}
