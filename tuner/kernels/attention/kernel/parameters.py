"""The parameters that the portable and the Hopper kernel have in common, and their values."""

import math
from typing import Any, NamedTuple

from tuner.core.fields import Shape, next_power_of_two
from tuner.kernels.attention.arguments import DESCALES, NO_LIMIT, Options
from tuner.kernels.attention.config import Tiles, group_of, slices
from tuner.kernels.runtime.plan import Call, Operand, Pointer

# What changes from call to call, or between models that can share a binary.
UNSPECIALIZED = [
    "seqs", "kv_heads", "max_splits", "slots", "window", "left", "right", "lse_stride",
    "table_seq_stride", "slopes_seq_stride", "q_token_units", "q_head_units", "out_token_units",
    "out_head_units", "k_head_units", "v_head_units", "q_v_token_units", "q_v_head_units",
]  # fmt: skip

_TENSORS = {
    **{name: name for name in ("q", "q_v", "out", "lse", *DESCALES)},
    "cu_q": "cu_seqlens_q",
    "cu_k": "cu_seqlens_k",
    "used_k": "seqused_k",
    "table": "block_table",
    "sinks": "s_aux",
    "slopes": "alibi_slopes",
}


class Constants(NamedTuple):
    BLOCK_M: int
    BLOCK_N: int
    GROUP: int  # query heads for each KV head
    PAGE: int  # 0 for packed keys
    KEY_ALIGNMENT: int  # of a block's first key
    # A head of DIM columns is held as two slices, MAIN and REST wide.
    K_DIM: int
    K_MAIN: int
    K_REST: int
    V_DIM: int
    V_MAIN: int
    V_REST: int
    V_SPAN: int  # the width of a row of split-KV's partial results
    # With constant strides, an address in the cache takes one instruction in place of seven.
    K_PAGE_STRIDE: int
    K_SLOT_STRIDE: int
    V_PAGE_STRIDE: int
    V_SLOT_STRIDE: int
    # Triton sees alignment only in multiples of 16, which 72 is not. So `*_units` count in these.
    STRIDE_UNIT: int
    PLAIN_SCORES: bool  # a positive scale, and neither softcap nor ALiBi
    # Take only sequences of more rows than this or, if it is negative, of at most as many.
    ROW_FILTER: int
    BLOCK_SEQS: int = 32  # sequences that the scheduler scans at once
    MERGE_ROWS: int = 0  # rows and splits that split-KV's reduction loads at once
    MERGE_SPLITS: int = 0
    MERGE_LAUNCH: bool = False
    V_IN_K: bool = False  # the values are the keys' main slice, as in MLA

    # The portable kernel only.
    DEPENDENT: bool = False
    DEFER_ROW_SUM: bool = False  # reduce across threads after the loop, to save its barriers
    ALWAYS_MASK: bool = False  # a branch between the dots sends P through shared memory
    SCALAR_PAGES: int = 0  # a block's pages, if they are loaded one by one and not for each key
    KEY_UNIT: int = 0  # see `key_offsets`
    PTX_MASK: bool = False
    RECOMPUTE_ROWS: bool = False  # for the epilogue, so that they hold no registers in the loop
    RELOAD_PAGES: bool = False  # handed from loop to loop, they are loaded twice, in two layouts
    PEEL: bool = False
    FIXED_MAX: bool = False  # the peeled loop takes 0 for the rows' maximum; see `_in_range`
    SWAP: bool = False
    BLOCK_D: int = 0  # see `Tiles.block_d`

    # The Hopper kernel only.
    CONSUMERS: int = 0
    REGISTERS: int = 0  # of a consumer's thread
    STAGES: int = 0
    Q_STAGES: int = 0
    Q_IN_REGISTERS: bool = False
    MIXED: bool = False  # prompts and decodes are claimed in turn
    WHOLE_TILES: bool = False
    STREAM_K: bool = False

    def with_merge(self, tokens: int, block_m: int, threads: int, registers: int) -> "Constants":
        """Size the reduction of splits to this many `registers` for each thread."""
        capacity = max(registers * threads // self.V_SPAN, 4)
        rows = min(
            next_power_of_two(self.GROUP * tokens), block_m, next_power_of_two(capacity // 4)
        )
        return self._replace(MERGE_ROWS=rows, MERGE_SPLITS=min(capacity // rows, 16))


def constants(call: Call, shape: Shape, tiles: Tiles, row_filter: int) -> Constants:
    options, head_dim, v_dim = Options(**call.options), shape["head_dim"], shape["v_dim"]
    (k_main, k_rest), (v_main, v_rest) = slices(head_dim), slices(v_dim)
    (k_page, k_slot), (v_page, v_slot) = ((0, *call.operands[n].strides)[-4:-2] for n in "kv")
    adjusted = options.softcap or "alibi_slopes" in call.operands
    return Constants(
        BLOCK_M=tiles.block_m, BLOCK_N=tiles.block_n, GROUP=group_of(shape), PAGE=shape["page"],
        KEY_ALIGNMENT=math.gcd(shape["page"] or 1, tiles.block_n),
        K_DIM=head_dim, K_MAIN=k_main, K_REST=k_rest, V_DIM=v_dim, V_MAIN=v_main, V_REST=v_rest,
        V_SPAN=next_power_of_two(v_main + v_rest),
        K_PAGE_STRIDE=k_page, K_SLOT_STRIDE=k_slot, V_PAGE_STRIDE=v_page, V_SLOT_STRIDE=v_slot,
        STRIDE_UNIT=_strides_in_units(call)[0],
        PLAIN_SCORES=options.scale(head_dim) > 1e-30 and not adjusted, ROW_FILTER=row_filter,
    )  # fmt: skip


def common_arguments(call: Call, shape: Shape) -> dict[str, Any]:
    given, options = call.operands, Options(**call.options)
    left = options.left if 0 <= options.left < NO_LIMIT else None
    right = options.right_limit if 0 <= options.right_limit < NO_LIMIT else NO_LIMIT
    table_strides = given["block_table"].strides if "block_table" in given else (None, None)
    arguments = {
        **{name: Pointer(of) if of in given else None for name, of in _TENSORS.items()},
        "k": Pointer("v" if "q_v" in given else "k", unbounded=True),  # whole keys begin with v
        "v": Pointer("v", unbounded=True),
        "q_v_token_units": None,
        "q_v_head_units": None,
        **_strides_in_units(call)[1],
        "seqs": shape["seqs"],
        "kv_heads": shape["kv_heads"],
        "left": left,
        "right": right,
        "window": NO_LIMIT if left is None else min(left + right + 1, NO_LIMIT),
        "scale": options.scale(shape["head_dim"]),
        "softcap": float(options.softcap) or None,
        "lse_stride": given["lse"].strides[0] if "lse" in given else None,
        "table_seq_stride": table_strides[0],
        "table_page_stride": table_strides[1],
    }
    for name in ("slopes", *DESCALES):
        operand = given.get(_TENSORS[name])
        seq, head = _broadcast_strides(operand) if operand else (None, None)
        arguments |= {f"{name}_seq_stride": seq, f"{name}_head_stride": head}
    return arguments


def max_tiles(call: Call, shape: Shape, tiles: Tiles) -> int:
    """For one KV head, however q's tokens are divided among the sequences."""
    rows = call.operands["q"].shape[0] * group_of(shape)
    return int(rows + shape["seqs"] * (tiles.block_m - 1)) // tiles.block_m


def _strides_in_units(call: Call) -> tuple[int, dict[str, int]]:
    given = call.operands
    by_token = [name for name in ("q", "q_v", "out") if name in given]
    strides = {f"{name}_head": given[name].strides[-2] for name in (*by_token, "k", "v")}
    strides |= {f"{name}_token": given[name].strides[0] for name in by_token}
    unit = math.gcd(16, *strides.values())
    return unit, {f"{name}_units": stride // unit for name, stride in strides.items()}


def _broadcast_strides(operand: Operand) -> tuple[int, ...]:
    """Its strides when it is broadcast to [sequences, heads]."""
    axes = zip(operand.shape, operand.strides, strict=True)
    return (0, 0, *(stride if size > 1 else 0 for size, stride in axes))[-2:]
