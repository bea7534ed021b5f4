"""The default of `linear`, and where the search looks for better."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from tuner.core.fields import Shape, cdiv, next_power_of_two
from tuner.core.space import TRITON, Config, Space
from tuner.core.target import Target
from tuner.kernels.gemm import dense_tiles, hopper_space
from tuner.kernels.gemm.config import BLOCK_SCALED_WIDTHS, SKINNY_ROWS, WIDTHS, Tiles
from tuner.kernels.gemm.dense_tiles import DenseTile, dense_default, dense_problem, dense_starts
from tuner.kernels.quant.scheme import BLOCK, operand_bytes, scheme_of, tile_bytes, weight_bytes
from tuner.kernels.quant.tiles import is_promising, packed_axes, packed_tiles
from tuner.kernels.runtime.options import CDNA_GEMM, is_rdna, vendor_axes, vendor_defaults

BLAS = Config(backend="blas")

_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)
_PLAIN_WIDTHS = (16, 32, 64, 128, 256)
_MAX_UNEVEN_WAVES = 6  # with more, too little is lost in the last one to reshape the work for it


def default(shape: Shape, target: Target) -> Config:
    """Few distinct binaries, so that a new shape usually finds its own already compiled."""
    if hopper_space.applies(shape, target):
        return hopper_space.default(shape, target)
    rows = _rows(shape)
    aligned = all(size and size % 16 == 0 for size in (shape["n"], shape["k"]))
    is_tiled = aligned and rows > SKINNY_ROWS and not scheme_of(shape).is_packed
    if scheme_of(shape).block and not dense_problem(shape, target):
        if rows > SKINNY_ROWS:
            return _dense_config(dense_default(shape, target))
        return _portable_default(shape, target).but(schedule="descriptors", num_stages=6)
    if target.chip.matrix != "wgmma" or not is_tiled:
        return _portable_default(shape, target)
    fills_the_chip = 2 * cdiv(shape["m"], 128) * cdiv(shape["n"], 128) > target.units
    if scheme_of(shape).is_quantized and fills_the_chip:
        return _config(target, 64, 128, 128, schedule="descriptors", num_stages=4)
    if not fills_the_chip or rows < 256:
        block_k = min(256 // weight_bytes(shape), 128)
        return _config(target, 64, 64, block_k, schedule="descriptors", num_stages=5)
    return _config(
        target, 128, 128, 128 // weight_bytes(shape), schedule="persistent", num_stages=5
    )


def _portable_default(shape: Shape, target: Target) -> Config:
    """It takes any strides and alignment."""
    if scheme_of(shape).is_packed:
        return next(_packed_starts(shape, target))
    block_m, size = min(_rows(shape), 128), operand_bytes(shape, target)
    skinny = block_m <= SKINNY_ROWS
    block_n = 64 if block_m <= 64 else 128
    block_k = min((256 if skinny else 128) // size, 128)
    if block_m == 128 and (_spills_early(target) or target.capability >= 120):
        block_k //= 2  # or it would spill
    if is_rdna(target) and size == 4:  # without the matrix unit, more would spill
        block_m, block_n, block_k = min(block_m, 64), 64, 16
    elif target.vendor == "amd" and shape["k"] % 16:
        block_k = 64 // size  # each element is loaded alone, by its own address
    block_k = max(block_k, scheme_of(shape).min_block_k)
    tiles = cdiv(shape["m"], block_m) * cdiv(shape["n"], block_n)
    starved = 2 * tiles <= target.units and shape["k"] >= 8 * block_k
    if target.vendor == "nvidia":
        stage_bytes = tile_bytes(shape, target, block_m, block_n, block_k)
        stages = min(target.chip.shared_bytes // stage_bytes, 4)
    else:
        stages = 1 if is_rdna(target) and size == 4 else 2  # pipelined, that binary lacks a wait
    return _config(
        target, block_m, block_n, block_k, swap=skinny, split_k=4 if starved else 1,
        num_warps=8 if _rows(shape) >= 128 else 4, num_stages=stages,
    )  # fmt: skip


def fallbacks(shape: Shape, target: Target) -> list[Config]:
    last_resort = _config(target, 32, 32, 32, num_stages=1, **vendor_defaults(target))
    ours = [_portable_default(shape, target), last_resort]
    return ours if target.vendor == "cpu" or scheme_of(shape).is_quantized else [*ours, BLAS]


def space(shape: Shape, target: Target) -> Space:
    if hopper_space.applies(shape, target):
        return hopper_space.space(shape, target, _portable_default(shape, target))
    if target.vendor == "cpu":
        return _interpreter_space(shape, target)
    rows, nvidia = _rows(shape), target.vendor == "nvidia"
    axes: dict[str, tuple[Any, ...]] = {
        "backend": (TRITON,),
        "block_m": tuple(b for b in (16, 32, 64, 128, 256) if min(rows // 4, 64) <= b <= rows),
        "block_n": _widths(shape),
        "block_k": (32, 64, 128, 256, 512) if rows <= 256 else (32, 64, 128),
        "split_k": _SPLITS,
        "swap": (False, True) if rows <= 256 else (False,),
        "schedule": _schedules(shape, target),
        "num_warps": (2, 4, 8) if nvidia or target.chip.wave == 32 else (1, 2, 4, 8),
        "num_stages": (2, 3, 4, 5, 6, 8) if nvidia else (1, 2, 3),
        **vendor_axes(target),
        **packed_axes(scheme_of(shape), target),
    }

    def keep(config: Config) -> bool:
        return _promising(Tiles.read(config), shape, target)

    def starts() -> Iterator[Config]:
        tiles = list(_starts(shape, target))
        if scheme_of(shape).is_packed:
            tiles = list(dict.fromkeys(_packed_starts(shape, target)))
        elif scheme_of(shape).on(target).quantizes_activations:
            tiles = [c.but(block_k=128) for c in tiles]
            tiles += [c.but(num_stages=3) for c in tiles if c["num_stages"] > 3 and rows > 256]
            tiles = [*_fp8_starts(shape, target, tiles), *tiles]
        else:
            if not scheme_of(shape).is_quantized:
                yield BLAS
            if _spills_early(target):  # its operands stay in registers, and deep tiles spill
                is_skinny = rows <= SKINNY_ROWS
                tiles = [c.but(block_k=c["block_k"] // 2 if is_skinny else 32) for c in tiles]
        if _has_dense_tiles(shape, target):
            yield from map(_dense_config, dense_starts(shape, target))
        kept = list(filter(keep, tiles))
        yield from kept
        yield from islice(filter(keep, _tail_starts(shape, target)), 2)
        yield from islice(filter(keep, _stream_starts(shape, target, kept)), 2)

    return Space(axes, keep, starts())


def _widths(shape: Shape) -> tuple[int, ...]:
    rows, scheme = _rows(shape), scheme_of(shape)
    has_tails = rows > SKINNY_ROWS and not scheme.is_packed
    widths = (BLOCK_SCALED_WIDTHS if scheme.block else WIDTHS) if has_tails else _PLAIN_WIDTHS
    return tuple(n for n in widths if rows <= 256 or n >= 64)


def _schedules(shape: Shape, target: Target) -> tuple[str, ...]:
    rows, scheme = _rows(shape), scheme_of(shape).on(target)
    has_tma, is_skinny = target.has_tma and not scheme.is_packed, rows <= SKINNY_ROWS
    offered = {
        "pointers": True,
        "descriptors": has_tma,
        "persistent": has_tma and rows >= 256,
        "stream_pointers": not is_skinny,
        "stream_descriptors": has_tma and not is_skinny,
        "quantizing": is_skinny and scheme.quantizes_activations and scheme.block,
    }
    return tuple(filter(offered.get, offered))


def _has_dense_tiles(shape: Shape, target: Target) -> bool:
    """Fewer rows leave most of a wgmma's 64 to TMA, which is slow to fill them in."""
    return _rows(shape) > SKINNY_ROWS and not dense_problem(shape, target)


@lru_cache(1024)
def _dense_config(tile: DenseTile) -> Config:
    fields = {"num_warps": tile.num_warps, "swap": False, **tile._asdict()}
    return Config({"backend": TRITON, "schedule": "specialized", **fields})


def _promising(tiles: Tiles, shape: Shape, target: Target) -> bool:
    if tiles.is_specialized:
        is_plain = tiles.num_warps == tiles.dense.num_warps  # it ignores the field
        has_tiles = is_plain and _has_dense_tiles(shape, target)
        return has_tiles and dense_tiles.is_promising(tiles.dense, shape, target)
    count = tiles.count(shape["m"], shape["n"])
    steps = cdiv(shape["k"], tiles.block_k)
    threads = tiles.num_warps * target.chip.wave
    scheme = scheme_of(shape)
    accumulators = tiles.block_m * tiles.block_n * (1 + tiles.promotes(shape, target))
    if target.chip.matrix == "wgmma":  # which holds no operands in registers
        most = 192 if tiles.tail_n else 128
    else:
        most = 64 if tiles.streams else 128  # with more, stream-K spills
    if tiles.tail_n and not _tail_pays(tiles, shape, target):
        return False
    if tiles.streams and not _stream_pays(tiles, shape, target):
        return False
    if scheme.is_packed and not is_promising(tiles.packed, scheme, target):
        return False
    narrowest = tiles.tail_n or tiles.block_n
    buffers = tiles.num_stages - (target.chip.matrix not in ("wgmma", "tcgen05"))
    return (
        tiles.stage_bytes(shape, target) * buffers <= target.chip.shared_bytes
        and 2 <= accumulators // threads <= most
        and tiles.block_k <= max(next_power_of_two(shape["k"]), 32)
        and (tiles.split_k == 1 or 2 * tiles.split_k <= steps)
        and (tiles.split_k == 1 or tiles.streams or count * tiles.split_k <= 6 * target.units)
        and (tiles.block_k <= 256 or not tiles.uses_tma)
        and not tiles.repeats_work(tiles.block_m, narrowest, tiles.num_warps, target)
    )


def _tail_pays(tiles: Tiles, shape: Shape, target: Target) -> bool:
    """It must save a wave, or be the widest tile that fp8's two accumulators leave room for."""
    if tiles.promotes(shape, target):
        if tiles.block_n == 192:
            return True
    elif tiles.persistent:  # Triton resets two accumulators in a way that serializes every wgmma
        return False
    narrower = max((n for n in _widths(shape) if n < tiles.block_n), default=tiles.head_n)
    waves = _waves(shape, target, tiles.block_m, tiles.block_n)
    return waves <= _MAX_UNEVEN_WAVES and waves < _waves(shape, target, tiles.block_m, narrower)


def _stream_pays(tiles: Tiles, shape: Shape, target: Target) -> bool:
    """Even if it shares nothing at the top of the bucket, it may further down."""
    count = tiles.count(shape["m"], shape["n"])
    is_plain_split = count * tiles.split_k <= target.units
    # The last of a tile's programs reads all their sums. 8 differs from 4 only if few are left.
    splits = (2, 4, 8) if 0 < 4 * (count % target.units) < target.units else (2, 4)
    is_uneven = count <= _MAX_UNEVEN_WAVES * target.units
    return is_uneven and not is_plain_split and tiles.split_k in splits


def _starts(shape: Shape, target: Target) -> Iterator[Config]:
    """Tiles that are often good, each split just enough to give every unit work."""
    rows, nvidia = _rows(shape), target.vendor == "nvidia"
    loads = "descriptors" if target.has_tma else "pointers"
    if rows <= SKINNY_ROWS:
        for block_n, block_k, stages in ((64, 128, 5), (32, 256, 4), (16, 256, 5), (64, 256, 3)):
            warps = 4 if block_n > 16 else 2
            if not nvidia:  # at most one for each matrix instruction
                warps = min(warps, rows * block_n // 256)
            for fill in (1, 2):
                yield _config(
                    target, rows, block_n, block_k, swap=True,
                    split_k=_split(shape, rows, block_n, fill * target.units),
                    num_warps=warps, num_stages=stages if nvidia else 2,
                )  # fmt: skip
        return
    if rows >= 256 and target.has_tma:
        for block_m, block_n, warps, stages in (
            (128, 256, 8, 4),
            (256, 128, 8, 4),
            (128, 128, 4, 5),
        ):
            yield _config(
                target, block_m, block_n, 64,
                schedule="persistent", num_warps=warps, num_stages=stages,
            )  # fmt: skip
    if rows > 256 and target.chip.matrix == "mfma":  # two waves on each SIMD
        for block_n in (256, 128):
            yield _config(target, 256, block_n, 64, num_warps=8, waves_per_eu=2)
    for block_m, block_n, block_k, warps, stages in (
        (128, 256, 64, 8, 4), (128, 128, 64, 4, 3), (128, 128, 64, 8, 6), (128, 64, 128, 4, 4),
        (64, 128, 128, 4, 4), (64, 64, 128, 4, 6), (128, 32, 128, 4, 5), (64, 32, 128, 4, 8),
    ):  # fmt: skip
        if block_m <= rows and (rows <= 256 or block_n >= 128):
            yield _config(
                target, block_m, block_n, block_k, schedule=loads,
                split_k=_split(shape, block_m, block_n, target.units),
                num_warps=warps, num_stages=stages if nvidia else 2,
            )  # fmt: skip


def _fp8_starts(shape: Shape, target: Target, others: list[Config]) -> Iterator[Config]:
    """Few rows can do without a launch to quantize them. Many need wide tiles to spare L2."""
    schedules = _schedules(shape, target)
    if "quantizing" in schedules:
        yield from dict.fromkeys(config.but(schedule="quantizing") for config in others[:2])
    if "persistent" in schedules and _waves(shape, target, 128, 128) > 1:
        for schedule, block_n in (("descriptors", 192), ("persistent", 192), ("persistent", 128)):
            yield _config(target, 128, block_n, BLOCK, schedule=schedule, num_warps=8, num_stages=5)


def _tail_starts(shape: Shape, target: Target) -> Iterator[Config]:
    """The tiles with a tail whose waves take less time than any without, best first."""

    def duration(tile: tuple[int, int]) -> float:
        rows, columns = tile  # a step is bound by its products, or else by its loads
        return _waves(shape, target, *tile) * max(rows * columns / 64, rows + columns)

    tiles = [(m, n) for m in (64, 128, 256) if m <= _rows(shape) for n in _widths(shape)]
    size, loads = operand_bytes(shape, target), "descriptors" if target.has_tma else "pointers"
    for block_m, block_n in sorted(tiles, key=duration):
        if block_n in _PLAIN_WIDTHS:
            return
        is_deep = block_m + block_n <= 192 and target.chip.matrix == "wgmma"
        block_k = min((256 if is_deep else 128) // size, BLOCK)
        stages = target.chip.shared_bytes // tile_bytes(shape, target, block_m, block_n, block_k)
        yield _config(
            target, block_m, block_n, block_k, schedule=loads, num_warps=8 if block_m > 64 else 4,
            num_stages=max(min(stages, 6), 2) if target.vendor == "nvidia" else 2,
        )  # fmt: skip


def _stream_starts(shape: Shape, target: Target, others: list[Config]) -> Iterator[Config]:
    """The other starts that are not split, with their last wave shared out."""
    for config in others if "stream_pointers" in _schedules(shape, target) else ():
        tiles = Tiles.read(config)
        if tiles.split_k == 1 and not tiles.tail_n and not tiles.persistent:
            yield config.but(schedule=f"stream_{tiles.schedule}", split_k=4)


def _packed_starts(shape: Shape, target: Target) -> Iterator[Config]:
    """A skinny program has few bytes in flight, so each unit needs several."""
    rows = _rows(shape)
    for tile in packed_tiles(rows, scheme_of(shape), target):
        most = max(shape["k"] // (4 * tile.block_k), 1)
        for fill in (4, 2) if rows <= SKINNY_ROWS else (1,):
            split = min(_split(shape, tile.block_m, tile.block_n, fill * target.units), most, 8)
            yield _config(target, **tile._asdict(), split_k=2 ** (split.bit_length() - 1))


def _interpreter_space(shape: Shape, target: Target) -> Space:
    """Warps and stages mean nothing there, and small tiles only take longer."""
    blocks = (32, 64, 128, 256)
    axes = {name: (value,) for name, value in default(shape, target).items()}
    return Space({**axes, "block_n": blocks, "block_k": blocks, "split_k": (1, 2)})


def _split(shape: Shape, block_m: int, block_n: int, programs: int) -> int:
    tiles = cdiv(shape["m"], block_m) * cdiv(shape["n"], block_n)
    return max(split for split in _SPLITS if split == 1 or split * tiles <= programs)


def _waves(shape: Shape, target: Target, block_m: int, block_n: int) -> int:
    return cdiv(cdiv(shape["m"], block_m) * cdiv(shape["n"], block_n), target.units)


def _spills_early(target: Target) -> bool:
    """RDNA, or a chip that is not in the table and gets the same caution."""
    return target.chip.matrix in ("wmma", "none")


def _rows(shape: Shape) -> int:
    return max(next_power_of_two(shape["m"]), 16)


@lru_cache(1024, typed=True)  # a miss then finds its config parsed and hashed
def _config(target: Target, block_m: int, block_n: int, block_k: int, **others: Any) -> Config:
    plain = {"split_k": 1, "swap": False, "schedule": "pointers", "num_warps": 4, "num_stages": 2}
    blocks = {"block_m": block_m, "block_n": block_n, "block_k": block_k}
    vendor = vendor_defaults(target, **CDNA_GEMM)
    return Config({"backend": TRITON, **blocks, **plain, **vendor, **others})
