"""The default of attention, and where the search looks for better."""

from collections.abc import Iterator
from typing import Any

from tuner.core.fields import Shape, cdiv, next_power_of_two
from tuner.core.space import TRITON, Config, Space
from tuner.core.target import Target
from tuner.kernels.attention.backend_rules import other_configs
from tuner.kernels.attention.config import (
    CONSUMER_ROWS,
    MIN_TILE,
    PORTABLE,
    SHORT_ROWS,
    SPECIALIZED,
    Tiles,
    can_specialize,
    decode_tiles,
    fitted_config,
    group_of,
    is_hopper_mla,
    is_latent,
    key_bytes,
    make_config,
    slices,
)
from tuner.kernels.runtime.options import is_rdna, vendor_axes, vendor_defaults

Axes = dict[str, tuple[Any, ...]]

_LARGE_RESULT = 2**13  # of a tile, in elements: one program is slow to merge many of these
_MAX_UNSPLIT_KEYS = 1024  # merging splits of a tall tile takes about as long as these
_CDNA_WAVES = 8  # that a default runs on a compute unit: two on each SIMD
_MMA_WARPS = 8  # of a peeled tile, that an SM has registers for
_NARROW_WINDOW = 256  # keys: much of a larger tile would be masked


def default(shape: Shape, target: Target) -> Config:
    if is_hopper_mla(shape, target):
        return next(_specialized_latent_starts(shape, target))
    return next(_specialized_starts(shape, target), None) or _portable_default(shape, target)


def fallbacks(shape: Shape, target: Target) -> list[Config]:
    smallest = make_config(target, MIN_TILE, MIN_TILE, split=1, num_stages=1)
    return [_portable_default(shape, target), smallest]


def space(shape: Shape, target: Target) -> Space:
    if target.vendor == "cpu":
        return _interpreter_space(shape, target)

    def keep(config: Config) -> bool:
        return _promising(Tiles.read(config), shape, target)

    is_specialized = _fills_the_card(shape, target) and any(_specialized_starts(shape, target))

    def starts() -> Iterator[Config]:
        yield from other_configs(shape, target)
        yield from _specialized_starts(shape, target)
        yield from filter(keep, _specialized_latent_starts(shape, target))
        if not is_specialized:
            yield from filter(keep, _portable_starts(shape, target))

    if not is_specialized:
        return Space(_portable_axes(shape, target), keep, starts())

    def keep_few(config: Config) -> bool:
        """These compile slowly, and ring buffers of other depths have not been seen to win."""
        buffered_keys = config["block_n"] * config["num_stages"]
        usual = (
            buffered_keys >= 256 if config["block_m"] > CONSUMER_ROWS else config["block_n"] == 64
        )
        return config["schedule"] == SPECIALIZED and usual and keep(config)

    return Space(_specialized_axes(shape, target), keep_few, starts())


def _promising(tiles: Tiles, shape: Shape, target: Target) -> bool:
    if tiles.shared_bytes(shape, target) > target.chip.shared_bytes:
        return False
    if shape["batch"] == "decode":
        # A graph may be replayed on one long sequence among short ones, whatever it was tuned on.
        if not tiles.split:
            return False
    elif tiles.schedule == SPECIALIZED:
        if tiles.split != _may_be_uneven(shape, target):
            return False
    elif tiles.split and not _may_split(shape, target, tiles.block_m):
        return False
    if (tiles.merge_launch and not tiles.split) or (tiles.peel and tiles.block_m <= SHORT_ROWS):
        return False
    if tiles.swap and (tiles.block_m > SHORT_ROWS or (target.has_tma and tiles.block_n < 64)):
        return False
    if tiles.schedule == SPECIALIZED:
        fits = tiles.live_registers(shape) + 36 <= tiles.registers(shape, target)[0]
        is_resident = tiles.split * tiles.shared_bytes(shape, target) <= target.chip.shared_bytes
        is_plain = tiles.num_warps == 4 and not tiles.decode_split  # it ignores `num_warps`
        return fits and is_resident and is_plain
    threads = tiles.num_warps * target.chip.wave
    held = tiles.block_m * (sum(slices(shape["v_dim"])) + tiles.block_n) // threads
    copied = tiles.block_n * key_bytes(shape) // threads
    return held <= 160 and (16 if target.vendor == "amd" else 32) <= copied <= 640


def _rows(shape: Shape) -> int:
    return max(next_power_of_two(shape["q_len"] * group_of(shape)), MIN_TILE)


def _tile_count(shape: Shape, block_m: int) -> int:
    count: int = max(cdiv(shape["q_tokens"] * group_of(shape), block_m), shape["seqs"])
    return int(count * shape["kv_heads"])


def _prompt_tiles(shape: Shape, block_m: int) -> int:
    """The decodes of a mixed batch do not count: they end long before a prompt's tile does."""
    if shape["batch"] != "mixed":
        return _tile_count(shape, block_m)
    prompt = {**shape, "seqs": 1, "q_tokens": shape["q_tokens"] - shape["seqs"] + 1}
    return _tile_count(prompt, block_m)


def _may_split(shape: Shape, target: Target, block_m: int) -> bool:
    """Over a context, the low end of a bucket has as many keys for a quarter of the tiles."""
    return _prompt_tiles(shape, block_m) < (8 if _has_context(shape) else 2) * target.units


def _may_be_uneven(shape: Shape, target: Target) -> bool:
    """Whether a few long tiles can hold up a batch of this bucket, so that it needs stream-K."""
    keys = shape["kv_len"] if _has_context(shape) else shape["kv_len"] // 2
    if _keys_seen(shape, keys) <= _MAX_UNSPLIT_KEYS:
        return False
    return _has_context(shape) or _may_split(shape, target, 2 * CONSUMER_ROWS)


def _fills_the_card(shape: Shape, target: Target) -> bool:
    """Whether the top of the bucket needs no split-KV. A decode always may."""
    is_sparse = 2 * _tile_count(shape, 2 * CONSUMER_ROWS) <= target.units and shape["kv_len"] > 512
    return not (is_sparse or shape["batch"] == "decode")


def _splits_many_ways(shape: Shape, target: Target, block_m: int) -> bool:
    """Whether stream-K gives a tile about three splits or more, so that a second launch pays."""
    is_long = _keys_seen(shape, shape["kv_len"]) > 512
    return is_long and 8 * _tile_count(shape, block_m) <= 3 * target.units


def _keys_seen(shape: Shape, keys: int) -> int:
    seen: int = min(keys, shape["window"] or keys)
    return seen


def _has_context(shape: Shape) -> bool:
    return bool(shape["kv_len"] > max(shape["q_len"], 512))


# The portable kernel, on every chip


def _options(shape: Shape, target: Target) -> list[str]:
    """The boolean fields that can pay for this shape. Its configs have no others."""
    rows, is_prompt = _rows(shape), shape["batch"] != "decode"
    is_spread = can_specialize(shape, target) and _splits_many_ways(shape, target, CONSUMER_ROWS)
    pays = {
        "swap": is_latent(shape) and target.chip.matrix in ("wgmma", "mfma"),
        "peel": is_prompt and rows > SHORT_ROWS and shape["dtype"] != "fp32",
        "merge_launch": rows * shape["v_dim"] >= _LARGE_RESULT or is_spread,
    }
    return [name for name, can_pay in pays.items() if can_pay]


def _peeled(config: Config, shape: Shape, target: Target) -> Config:
    """Where the compiled loop is then shorter, and fits."""
    peeled = config.but(peel=True)
    if target.chip.matrix == "mma":
        for each, programs in _mma_tiles(peeled.but(num_stages=3), shape, target):
            tiles = Tiles.read(each)
            # Each program also takes 1 KiB of the SM's, and the chip's limit leaves room for one.
            needed = programs * (tiles.shared_bytes(shape, target) + 1024)
            fits = needed <= target.chip.shared_bytes + 1024 * (programs - 1)
            if fits and tiles.chains_mma(shape, target) and shape["head_dim"] <= 256:
                return each
    gains = target.chip.matrix == "mfma" or target.arch.startswith("gfx12")
    spills = shape["window"] or config["block_m"] < 128  # a window's edge is a third loop
    return peeled if gains and not spills else config


def _mma_tiles(config: Config, shape: Shape, target: Target) -> Iterator[tuple[Config, int]]:
    """In order of preference, each with the programs that must fit one SM.

    Two programs of four warps hide each other's softmax and prologue. With 32 rows to a warp, they
    also read keys from shared memory half as often, but 64 keys spill above head size 80.
    """
    block_m = min(_rows(shape), 128)
    columns = max(sum(slices(shape[dim])) for dim in ("head_dim", "v_dim"))
    if block_m == 128 and columns <= 128 and shape["kv_dtype"] == shape["dtype"]:
        paired, is_narrow = config.but(block_m=block_m, num_warps=4), columns <= 80
        waves = _prompt_tiles(shape, block_m) / target.units
        is_few = waves < (4 if is_narrow else 1) and not _has_context(shape)
        if 0 < shape["window"] <= _NARROW_WINDOW:
            yield paired.but(block_m=64, block_n=32), 2
        if columns > 96 and waves >= 6 and shape["kv_len"] <= 512:
            yield paired.but(block_n=32), 2  # the prologue takes as long as so short a loop
        if is_few or not is_narrow:
            yield paired.but(block_m=64), 2
        if is_narrow:
            yield paired, 2
    for block_n in (64, 32, 16):
        if block_n <= config["block_n"]:
            yield config.but(block_m=block_m, block_n=block_n), 1


def _portable_default(shape: Shape, target: Target) -> Config:
    config = fitted_config(shape, target, _rows(shape))
    config = config.but(**dict.fromkeys(_options(shape, target), False))
    if "peel" in config:
        config = _peeled(config, shape, target)
    is_lean = config["block_m"] == MIN_TILE and shape["kv_dtype"] in ("bf16", "fp16")
    if target.chip.matrix == "mfma" and is_latent(shape) and is_lean:
        # Unswapped, gfx942 transposes the block for P·V, and Q·K reads it two bytes at a time.
        config = config.but(waves_per_eu=2, swap=target.arch == "gfx942")
    # A decode batch may be replayed on any lengths, so it is always ready to split.
    is_decode, rows = shape["batch"] == "decode", config["block_m"]
    is_mma = target.chip.matrix == "mma" and config.get("peel")
    if is_mma and _has_context(shape):
        rows = MIN_TILE * _MMA_WARPS  # an SM is full with two tiles of 64 rows, not with one
    needs_split = is_decode or _prompt_tiles(shape, rows) < target.units
    split, decode_split = 3 if config["block_m"] <= SHORT_ROWS else 2, 2
    if target.chip.wave == 64:
        split = _CDNA_WAVES // config["num_warps"]
        decode_split = _CDNA_WAVES // decode_tiles(shape, target, 0).num_warps
    elif is_mma:
        split = _MMA_WARPS // config["num_warps"]  # more would wait for a second wave
    return config.but(
        split=split * needs_split, decode_split=decode_split * (shape["batch"] == "mixed")
    )


def _portable_starts(shape: Shape, target: Target) -> list[Config]:
    usual = _portable_default(shape, target)
    flipped = [usual.but(**{name: not usual[name]}) for name in _options(shape, target)]
    if target.vendor == "amd":
        return [*_amd_starts(usual, target), *flipped]
    if "swap" in usual:
        return [*_hopper_latent_starts(usual, shape), *flipped]
    if can_specialize(shape, target):
        first, flipped = default(shape, target), [usual, *flipped]
        if "merge_launch" in first:  # then it is tried on the specialized kernel
            flipped = [each for each in flipped if not each["merge_launch"]]
            flipped.insert(0, first.but(merge_launch=not first["merge_launch"]))
    if usual.get("peel") and usual["block_m"] < 128 <= _rows(shape):
        flipped.append(usual.but(block_m=128, num_warps=8, split=min(usual["split"], 1)))
    return [*_nvidia_starts(usual), *flipped]


def _portable_axes(shape: Shape, target: Target) -> Axes:
    rows = _rows(shape)
    decode_splits = (0, 2, 4, 8) if target.chip.wave == 64 else (0, 2, 4)
    return {
        "backend": (TRITON,),
        "block_m": tuple(m for m in (16, 32, 64, 128, 256) if min(rows // 8, 32) <= m <= rows),
        "block_n": (16, 32, 64, 128, 256),
        "split": (0, 1, 2, 3, 4, 6, 8),
        "decode_split": decode_splits if shape["batch"] == "mixed" else (0,),
        "schedule": (PORTABLE,),
        **dict.fromkeys(_options(shape, target), (False, True)),
        **_VENDOR_AXES[target.vendor](target),
    }


def _interpreter_space(shape: Shape, target: Target) -> Space:
    """Warps and stages mean nothing there, and small tiles only take longer."""
    axes = {name: (value,) for name, value in default(shape, target).items()}
    return Space({**axes, "block_n": (64, 128, 256), "split": (0, 1)})


# AMD


def _amd_starts(usual: Config, target: Target) -> list[Config]:
    """Around the default: more keys or more waves, fewer stages or more, and the other MFMA."""
    block_m, block_n, warps = usual["block_m"], usual["block_n"], usual["num_warps"]
    unbounded = usual.but(waves_per_eu=0)
    starts = [
        usual.but(block_n=2 * block_n),
        usual.but(num_stages=3 - usual["num_stages"]),
        usual.but(decode_split=0),
    ]
    if block_m <= SHORT_ROWS:
        wide = usual.but(block_n=2 * block_n, num_warps=min(2 * warps, 8))
        narrow = usual.but(block_n=max(block_n // 2, MIN_TILE), num_warps=max(warps // 2, 1))
        starts += [wide.but(split=split) for split in (2, 4)]
        starts += [unbounded.but(split=split) for split in (2, 4, 8)]
        starts += [narrow.but(split=6)] * is_rdna(target)
    elif is_rdna(target):
        starts.append(usual.but(block_m=block_m // 2, block_n=32, num_warps=4))
    else:
        small_mfma = vendor_defaults(target, waves_per_eu=2, matrix_instr_nonkdim=16)
        starts += [
            usual.but(**small_mfma),
            usual.but(block_m=64, block_n=2 * block_n, **small_mfma),
            usual.but(block_m=2 * block_m, block_n=2 * block_n, num_warps=8),
            unbounded.but(block_n=2 * block_n),
        ]
    return list(dict.fromkeys(starts))


def _amd_axes(target: Target) -> Axes:
    warps = (2, 4, 8) if target.chip.wave == 32 else (1, 2, 4, 8)
    return {"num_warps": warps, "num_stages": (1, 2, 3), **vendor_axes(target)}


# NVIDIA, and Hopper's specialized kernel


def _nvidia_starts(usual: Config) -> list[Config]:
    block_n, stages = usual["block_n"], usual["num_stages"]
    if usual["block_m"] <= SHORT_ROWS:
        wide = usual.but(block_n=min(2 * block_n, 256))
        return [
            wide.but(split=1, num_warps=8),
            wide.but(split=2, num_stages=max(stages - 1, 1)),
            *(usual.but(split=split) for split in (1, 2, 3, 4)),
            usual.but(block_n=max(block_n // 2, MIN_TILE), split=4, num_warps=2),
        ]
    return [
        usual.but(block_m=min(usual["block_m"], 64), num_warps=4),
        usual.but(block_n=min(2 * block_n, 128), split=min(usual["split"], 1)),
        usual.but(num_warps=12 - usual["num_warps"]),
        usual.but(num_stages=max(stages - 1, 1)),
        usual.but(decode_split=0),
    ]


def _hopper_latent_starts(usual: Config, shape: Shape) -> list[Config]:
    """wgmma reads the keys from shared memory once, but takes 64 rows: the keys, or many heads."""
    rows, whole = min(_rows(shape), CONSUMER_ROWS), usual.but(block_n=64, num_stages=2, split=1)
    if rows <= SHORT_ROWS:
        tiles = [whole.but(block_m=rows, swap=True, num_warps=warps) for warps in (8, 4)]
    else:
        tiles = [whole.but(block_m=rows), whole.but(block_m=rows, block_n=32, num_stages=4)]
    return [each.but(merge_launch=apart) for each in tiles for apart in (True, False)]


def _nvidia_axes(target: Target) -> Axes:
    return {"num_warps": (2, 4, 8), "num_stages": (2, 3, 4, 5)}


def _specialized_starts(shape: Shape, target: Target) -> Iterator[Config]:
    """The first is the default."""
    if not can_specialize(shape, target):
        return
    split = int(shape["batch"] == "decode" or _may_be_uneven(shape, target))
    starts = [(*tile, split) for tile in dict.fromkeys(_specialized_tiles(shape, target))]
    if shape["batch"] == "decode" and key_bytes(shape) <= 512:  # two programs fit one SM
        starts.append((64, 64, 2, 2))
    is_optional = "merge_launch" in _options(shape, target) and not _fills_the_card(shape, target)
    for m, n, stages, split in starts:
        config = make_config(target, m, n, schedule=SPECIALIZED, num_stages=stages, split=split)
        if split and is_optional:
            config = config.but(merge_launch=_splits_many_ways(shape, target, m))
        if _promising(Tiles.read(config), shape, target):
            yield config


def _specialized_latent_starts(shape: Shape, target: Target) -> Iterator[Config]:
    if is_hopper_mla(shape, target):
        split = int(shape["batch"] == "decode" or _may_be_uneven(shape, target))
        for block_n, stages in ((64, 2), (32, 4)):
            yield make_config(
                target, CONSUMER_ROWS, block_n, schedule=SPECIALIZED, num_stages=stages,
                split=split, merge_launch=bool(split),
            )  # fmt: skip


def _specialized_tiles(shape: Shape, target: Target) -> list[tuple[int, int, int]]:
    """Rows, keys and stages. Short tiles have half as much to merge, and tall ones reuse keys."""
    if _rows(shape) <= CONSUMER_ROWS:
        return [(64, 64, 4), (64, 64, 3), (64, 128, 3 if key_bytes(shape) <= 256 else 2)]
    is_wide = key_bytes(shape) > 640
    tall = [(128, 64, 2)] if is_wide else [(128, 128, 2), (128, 64, 4), (192, 64, 4)]
    if shape["causal"] and _keys_seen(shape, shape["kv_len"]) <= 512 and not is_wide:
        tall.insert(0, (128, 64, 4))  # much of a wide block would be masked
    short, tiles = (64, 64, 3 if is_wide else 4), _prompt_tiles(shape, 2 * CONSUMER_ROWS)
    if (2 if is_wide else 4) * tiles <= target.units:
        return [short, *tall]
    return [*tall, short] if tiles <= target.units else tall


def _specialized_axes(shape: Shape, target: Target) -> Axes:
    rows = _rows(shape)
    return {
        "backend": (TRITON,),
        "block_m": (64,) if rows <= 64 else (64, 128) if rows <= 256 else (128, 192),
        "block_n": (64, 128),
        "split": (int(_may_be_uneven(shape, target)),),
        "decode_split": (0,),
        "schedule": (SPECIALIZED,),
        "num_warps": (4,),
        "num_stages": (3, 4) if rows <= 64 else (2, 4),
    }


_VENDOR_AXES = {"amd": _amd_axes, "nvidia": _nvidia_axes}
