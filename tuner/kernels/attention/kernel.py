"""From a call of attention and a config to its launches.

No plan depends on `max_seqlen_k`, or trusts `max_seqlen_q`: a captured graph may be replayed on
any lengths that fit its tensors.
"""

import math
from typing import Any

from tuner.core.fields import Shape, cdiv, next_power_of_two
from tuner.core.target import Target
from tuner.kernels.attention.arguments import DESCALES, per_sequence_strides
from tuner.kernels.attention.config import SPECIALIZED, WORKER_ROWS, Tiles, group_of, slices
from tuner.kernels.attention.device import portable
from tuner.kernels.attention.space import decode_tiles
from tuner.kernels.runtime.plan import COUNTERS, Call, Launch, Operand, Plan, Pointer, Unfit

_NO_LIMIT = 2**30
_OPTIONAL = {
    "lse": "lse",
    "cu_k": "cu_seqlens_k",
    "used_k": "seqused_k",
    "table": "block_table",
    "sinks": "s_aux",
    "slopes": "alibi_slopes",
    **{name: name for name in DESCALES},
}


def plan(call: Call, shape: Shape, tiles: Tiles, target: Target) -> Plan:
    if not call.operands["out"].span or not shape["seqs"]:
        return Plan([])
    short = decode_tiles(shape, target, tiles.decode_split)
    launch = _specialized if tiles.schedule == SPECIALIZED else _launch
    if not tiles.decode_split or shape["batch"] != "mixed" or short.block_m >= tiles.block_m:
        return launch(call, shape, tiles, target, takes=0)
    tall = launch(call, shape, tiles, target, takes=short.block_m)
    rest = _launch(call, shape, short, target, takes=-short.block_m, first_counter=tall.counters)
    return Plan(
        [*tall.launches, *rest.launches],
        {**tall.scratch, **rest.scratch},
        tall.counters + rest.counters,
    )


def _launch(
    call: Call, shape: Shape, tiles: Tiles, target: Target, takes: int, first_counter: int = 0
) -> Plan:
    """`takes` picks the sequences: those of more rows or, if negative, of up to that many."""
    seqs, kv_heads, threads = shape["seqs"], shape["kv_heads"], _threads(tiles, target)
    most_tiles = seqs if takes < 0 else _most_tiles(call, shape, tiles)
    programs = tiles.split * target.units / kv_heads
    slots = 4 * cdiv(math.ceil(programs * 5 / 4) + 1, 4)  # see ROUND_UP in device/schedule.py
    prefix, split = "decode_" if takes < 0 else "", programs > 1
    merging = _merging(
        shape, 1 if takes < 0 else shape["q_len"], tiles.block_m, threads, 64 * split
    )
    v_span = merging["V_SPAN"]
    scratch = {
        f"{prefix}partials": Operand.dense("fp32", kv_heads, slots, tiles.block_m, v_span),
        f"{prefix}partial_logs": Operand.dense("fp32", kv_heads, slots, tiles.block_m),
    }
    arguments = {
        **_operands(call, shape),
        **_scores(call),
        "partials": Pointer(f"{prefix}partials") if split else None,
        "partial_logs": Pointer(f"{prefix}partial_logs") if split else None,
        "counters": Pointer(COUNTERS, first_counter) if split else None,
        "programs": programs,
        "most_splits": min(call.options["num_splits"] or slots, slots),
        "slots": slots,
        "KEY_ALIGNMENT": math.gcd(shape["page"] or 1, tiles.block_n),
        **merging,
        "V_IN_K": call.options["v_in_k"] and slices(shape["head_dim"])[0] == shape["v_dim"],
        "BLOCK_M": tiles.block_m,
        "BLOCK_N": tiles.block_n,
        "BLOCK_SEQS": 32 if seqs <= 64 else 256 if seqs <= 512 else 1024,
        "TAKES": takes,
        "LATE_TOTAL": tiles.block_m < 64 and tiles.block_m * tiles.block_n <= 32 * threads,
        "DEPENDENT": target.has_dependent_launch,
    }
    grid = ((most_tiles + (math.ceil(programs) if split else 0)) * kv_heads,)
    options = tiles.options(target, tiles.num_warps, tiles.num_stages)
    launch = Launch(portable.attend, grid, arguments, options)
    return Plan([launch], scratch, 4 * cdiv(kv_heads * slots, 8)) if split else Plan([launch])


def _specialized(call: Call, shape: Shape, tiles: Tiles, target: Target, takes: int) -> Plan:
    from tuner.kernels.attention.device import hopper

    given = call.operands
    if not all(given[name].tileable for name in ("q", "k", "v", "out")):
        raise Unfit("the specialized schedule needs heads that are dense and aligned to 16 bytes")
    most_tiles, kv_heads = _most_tiles(call, shape, tiles), shape["kv_heads"]
    room = given["block_table"].shape[1] * shape["page"] if shape["page"] else given["k"].shape[0]
    countable = most_tiles * (room // tiles.block_n + 8) < _NO_LIMIT
    shares = bool(tiles.split) and countable and not call.options["num_splits"]
    if shares:
        grid = (kv_heads, max(tiles.split * target.units // kv_heads, 1))
    else:
        grid = (min(most_tiles * kv_heads, target.units), 1)
    programs = math.prod(grid)
    workers = tiles.block_m // WORKER_ROWS
    merging = _merging(shape, shape["q_len"], WORKER_ROWS, 128, 96 if shares else 0)
    slots = (2 * programs * workers, WORKER_ROWS)
    scratch = {
        "partials": Operand.dense("fp32", *slots, merging["V_SPAN"]),
        "partial_logs": Operand.dense("fp32", *slots),
    }
    registers, average = tiles.registers(shape, target)
    arguments = {
        **_operands(call, shape),
        **_scores(call),
        **merging,
        **{name: Pointer(name) if shares else None for name in scratch},
        "counters": Pointer(COUNTERS),
        "table_width": given["block_table"].shape[1] if shape["page"] else 0,
        "KEY_ALIGNMENT": math.gcd(shape["page"] or 1, tiles.block_n),
        "BLOCK_M": tiles.block_m,
        "BLOCK_N": tiles.block_n,
        "BLOCK_SEQS": 32 if shape["seqs"] <= 32 else 128,
        "TAKES": takes,
        "STAGES": tiles.num_stages,
        "Q_STAGES": tiles.query_stages(shape, target),
        "HOLD_Q": tiles.holds_queries(shape),
        "MIXED": shape["batch"] == "mixed" and workers > 1 and not (takes or shares),
        "REGISTERS": registers,
    }
    options = {**tiles.options(target, 4, 1), "maxnreg": average}
    launch = Launch(hopper.attend_specialized, grid, arguments, options)
    return (
        Plan([launch], scratch, 4 * cdiv(programs * workers, 4))
        if shares
        else Plan([launch], {}, 4)
    )


def _most_tiles(call: Call, shape: Shape, tiles: Tiles) -> int:
    rows = call.operands["q"].shape[0] * group_of(shape)
    return int(rows + shape["seqs"] * (tiles.block_m - 1)) // tiles.block_m


def _merging(shape: Shape, tokens: int, block_m: int, threads: int, cells: int) -> dict[str, int]:
    """How many rows and splits are merged at once, if a thread has room for `cells`."""
    v_span = next_power_of_two(sum(slices(shape["v_dim"])))
    room = max(cells * threads // v_span, 4)
    rows = min(next_power_of_two(group_of(shape) * tokens), block_m, next_power_of_two(room // 4))
    splits = min(room // rows, 16)
    return {
        "V_SPAN": v_span,
        "MERGE_ROWS": rows * (cells > 0),
        "MERGE_SPLITS": splits * (cells > 0),
    }


def _threads(tiles: Tiles, target: Target) -> int:
    return tiles.num_warps * target.chip.wave


def _operands(call: Call, shape: Shape) -> dict[str, Any]:
    given = call.operands
    arguments: dict[str, Any] = {
        **{name: Pointer(name) for name in ("q", "k", "v", "out")},
        **{name: Pointer(of) if of in given else None for name, of in _OPTIONAL.items()},
        **_strides(call),
        "cu_q": Pointer("cu_seqlens_q"),
        "seqs": shape["seqs"],
        "kv_heads": shape["kv_heads"],
        "GROUP": group_of(shape),
        "PAGE": shape["page"],
    }
    for name, dim in (("K", shape["head_dim"]), ("V", shape["v_dim"])):
        main, rest = slices(dim)
        arguments |= {f"{name}_DIM": dim, f"{name}_MAIN": main, f"{name}_REST": rest}
    return arguments


def _strides(call: Call) -> dict[str, Any]:
    given = call.operands
    coarse = {f"{name}_head": given[name].strides[-2] for name in ("q", "k", "v", "out")}
    coarse |= {f"{name}_token": given[name].strides[0] for name in ("q", "out")}
    unit = math.gcd(16, *coarse.values())
    strides: dict[str, Any] = {f"{name}_units": step // unit for name, step in coarse.items()}
    strides |= {f"{name}_dim_stride": given[name].strides[-1] for name in ("q", "k", "v", "out")}
    for name in "kv":
        page, slot = (0, *given[name].strides)[-4:-2]
        strides |= {f"{name.upper()}_PAGE_STRIDE": page, f"{name.upper()}_SLOT_STRIDE": slot}
    for name in ("slopes", *DESCALES):
        operand = given.get(_OPTIONAL[name])
        seq, head = per_sequence_strides(operand) if operand else (None, None)
        strides |= {f"{name}_seq_stride": seq, f"{name}_head_stride": head}
    of_table = given["block_table"].strides if "block_table" in given else (None, None)
    lse = given["lse"].strides[0] if "lse" in given else None
    return strides | {
        "table_seq_stride": of_table[0], "table_page_stride": of_table[1], "lse_stride": lse,
        "UNIT": unit,
    }  # fmt: skip


def _scores(call: Call) -> dict[str, Any]:
    left, right, scale, softcap = (call.options[n] for n in ("left", "right", "scale", "softcap"))
    right = 0 if call.options["causal"] else min(right, _NO_LIMIT) if right >= 0 else _NO_LIMIT
    left = left if 0 <= left < _NO_LIMIT else None
    adjusted = softcap or "alibi_slopes" in call.operands
    scale = call.operands["q"].shape[2] ** -0.5 if scale is None else scale
    return {
        "left": left,
        "right": right,
        "reach": _NO_LIMIT if left is None else min(left + right + 1, _NO_LIMIT),
        "scale": float(scale),
        "softcap": float(softcap) or None,
        "PLAIN_SCORES": scale > 1e-30 and not adjusted,
    }
