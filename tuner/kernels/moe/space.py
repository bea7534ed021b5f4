"""The default of `moe`, and where the search looks for better.

The search moves within the kind of config that is likely to win for a shape. The other kinds get
their turn as starts.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, NamedTuple

from tuner.core.fields import Shape, cdiv, next_power_of_two
from tuner.core.space import Config, Space
from tuner.core.target import Target
from tuner.kernels.moe import hopper_space
from tuner.kernels.moe.config import (
    MAX_UNSORTED_PAIRS,
    Gemm,
    Streamed,
    Swapped,
    Tiles,
    Tokenwise,
    max_pairs,
    stored_fields,
    streamed_problem,
    swapped_problem,
)
from tuner.kernels.quant.scheme import BLOCK, operand_bytes, scheme_of, weight_bytes
from tuner.kernels.quant.tiles import is_promising, packed_axes, packed_tiles
from tuner.kernels.runtime.options import CDNA_GEMM, is_rdna, vendor_axes, vendor_defaults

_SKINNY_ROWS = 32
_SWAPPED_AXES: dict[str, tuple[Any, ...]] = {
    "path": ("swapped",),
    "block_m": (96, 128, 160, 192),
    "span": (1, 2, 4, 8),
}


class _VendorRules(NamedTuple):
    default_stages: int
    max_start_stages: int
    stages_axis: tuple[int, ...]
    skinny_k_bytes: int  # of a row of the default's skinny tiles
    tokenwise_paths: tuple[str, ...]
    tokenwise_by_default: bool  # for a single token


_NVIDIA = _VendorRules(
    default_stages=3, max_start_stages=5, stages_axis=(2, 3, 4, 5, 6), skinny_k_bytes=256,
    tokenwise_paths=("tokenwise", "joined"), tokenwise_by_default=True,
)  # fmt: skip
_RDNA = _VendorRules(
    default_stages=2, max_start_stages=2, stages_axis=(1, 2, 3), skinny_k_bytes=128,
    tokenwise_paths=("tokenwise",), tokenwise_by_default=False,
)  # fmt: skip
_CDNA = _RDNA._replace(skinny_k_bytes=256)


def _rules(target: Target) -> _VendorRules:
    """The interpreter gets RDNA's, which ask for least."""
    if target.vendor == "nvidia":
        return _NVIDIA
    return _CDNA if target.chip.matrix == "mfma" else _RDNA


def default(shape: Shape, target: Target) -> Config:
    """Few distinct binaries, so that a new shape usually finds its own already compiled."""
    if hopper_space.applies(shape, target):
        return hopper_space.default(shape, target)
    if target.vendor == "cpu":
        gemm = Gemm(128, 128)
        return _tiles(target, "sorted", _block_m(shape, 64), gemm, gemm)
    if _rules(target).tokenwise_by_default and shape["m"] == 1 and _suits_tokenwise(shape, target):
        return next(_tokenwise_starts(shape, target))
    if _suits_swapped(shape, target):
        return next(_swapped_starts(shape))
    suits_hopper = not streamed_problem(shape, target)
    if suits_hopper and _block_m(shape, 128) == 128 and not scheme_of(shape).is_quantized:
        return next(_tiled_starts(shape, target))
    return _plain_tiles(shape, target)


def fallbacks(shape: Shape, target: Target) -> list[Config]:
    """The last two take any strides."""
    smallest = Gemm(32, 32)
    last_resort = _tiles(target, "sorted", 16, smallest, smallest, **vendor_defaults(target))
    # Next fastest, where `swapped` refuses a Triton that it does not know.
    wide = [next(_tiled_starts(shape, target))] if _suits_swapped(shape, target) else []
    return [*wide, _plain_tiles(shape, target), last_resort]


def space(shape: Shape, target: Target) -> Space:
    if hopper_space.applies(shape, target):
        return hopper_space.space(shape, target, _plain_tiles(shape, target))
    if target.vendor == "cpu":  # where warps and stages mean nothing, and small tiles take longer
        axes = {name: (value,) for name, value in default(shape, target).items()}
        return Space({**axes, "up_n": (64, 128, 256), "down_n": (64, 128, 256)})
    tiled = (c for c in _tiled_starts(shape, target) if _promising_tiles(c, shape, target))
    streamed = () if streamed_problem(shape, target) else _streamed_starts(shape, target)
    swapped = () if swapped_problem(shape, target) else _swapped_starts(shape)
    if _suits_swapped(shape, target):
        return Space(
            _SWAPPED_AXES,
            lambda config: Swapped.read(config).block_m in _SWAPPED_AXES["block_m"],
            chain(swapped, streamed, tiled),
        )
    if _suits_tokenwise(shape, target):
        return Space(
            _tokenwise_axes(target),
            lambda config: _promising_tokenwise(config, shape, target),
            chain(_tokenwise_starts(shape, target), islice(tiled, 2)),
        )
    if streamed and _block_m(shape, 128) == 128:
        return Space(
            _streamed_axes(),
            lambda config: _promising_streamed(config, shape, target),
            chain(tiled, streamed),
        )
    return Space(
        _tiled_axes(shape, target),
        lambda config: _promising_tiles(config, shape, target),
        chain(tiled, streamed, swapped),
    )


def _rows_per_expert(shape: Shape) -> float:
    """On average."""
    return float(shape["m"] * shape["top_k"] / shape["experts"])


def _block_m(shape: Shape, limit: int) -> int:
    """Enough for most experts, of which the popular ones have well over the average."""
    rows = min(int(2.5 * _rows_per_expert(shape)), shape["m"])
    return min(max(next_power_of_two(rows), 16), limit)


def _suits_tokenwise(shape: Shape, target: Target) -> bool:
    """Whether tokens seldom share an expert, whose weights that path reads once for each."""
    alone = shape["m"] == 1 or (shape["m"] <= 8 and _rows_per_expert(shape) <= 0.25)
    vectorized = shape["n"] % 16 == shape["k"] % 16 == 0  # else its tiles would spill
    scheme = scheme_of(shape).on(target)
    is_taken = not scheme.is_quantized or (scheme.block is not None and not scheme.is_widened)
    return alone and vectorized and is_taken


def _suits_swapped(shape: Shape, target: Target) -> bool:
    """Whether experts have enough pairs for padding to cost time."""
    return _block_m(shape, 128) == 128 and not swapped_problem(shape, target)


def _tiles(target: Target, path: str, block_m: int, up: Gemm, down: Gemm, **others: Any) -> Config:
    plain = {"path": path, "block_m": block_m, "swap": block_m <= _SKINNY_ROWS}
    gemms, vendor = stored_fields(up, down), vendor_defaults(target, **CDNA_GEMM)
    return Config({**plain, "short_tiles": False, **gemms, **vendor, **others})


def _plain_tiles(shape: Shape, target: Target) -> Config:
    if scheme_of(shape).is_packed:
        return next(_packed_starts(shape, target, ("sorted",)))
    rules, is_roomy = _rules(target), target.chip.matrix in ("wgmma", "mfma")
    block_m = _block_m(shape, 128 if is_roomy and not scheme_of(shape).is_quantized else 64)
    block_n, k_bytes = (64, rules.skinny_k_bytes) if block_m <= _SKINNY_ROWS else (128, 128)
    size = operand_bytes(shape, target)
    block_k = min(k_bytes // size, 128)
    warps = 8 if block_m == (64 if is_rdna(target) else 128) else 4
    if is_rdna(target) and size == 4:  # without the matrix unit, more would spill
        block_n, block_k = 64, 16
    elif target.vendor == "amd" and (shape["n"] % 16 or shape["k"] % 16):
        block_k = 64 // size  # each element is loaded alone, by its own address
    gemm = Gemm(block_n, max(block_k, scheme_of(shape).min_block_k), warps, rules.default_stages)
    return _tiles(target, "sorted", block_m, gemm, gemm)


def _packed_starts(shape: Shape, target: Target, paths: tuple[str, ...]) -> Iterator[Config]:
    for index, tile in enumerate(packed_tiles(_block_m(shape, 128), scheme_of(shape), target)):
        up, down = (
            Gemm(*tile[1:5])._replace(block_k=min(tile.block_k, max(next_power_of_two(k), 128)))
            for k in (shape["k"], shape["n"])
        )
        flags = {"swap": tile.swap, "late_scales": tile.late_scales, "overlap": tile.overlap}
        for path in paths if index == 0 else paths[:1]:
            yield _tiles(target, path, tile.block_m, up, down, **flags)


def _tiled_starts(shape: Shape, target: Target) -> Iterator[Config]:
    if scheme_of(shape).is_packed:
        yield from _packed_starts(shape, target, _tiled_paths(shape))
        return
    is_fp8 = scheme_of(shape).on(target).quantizes_activations

    def gemm(n: int, k: int, warps: int, stages: int, tma: bool, per_unit: int = 0) -> Gemm:
        """`k` is block_k for 16-bit weights."""
        block_k = BLOCK if is_fp8 else k * 2 // operand_bytes(shape, target)
        block_k = min(block_k, scheme_of(shape).block or block_k)
        if is_rdna(target):  # its operands stay in registers, and deep tiles spill by the hundred
            block_k = max(block_k // 2, 32)
        stages = min(stages, _rules(target).max_start_stages)
        return Gemm(n, block_k, warps, stages, tma and target.has_tma, per_unit)

    block_m, paths = _block_m(shape, 128), _tiled_paths(shape)
    skinny = [
        (gemm(32, 256, 2, 3, False), gemm(64, 64, 4, 3, False)),
        (gemm(64, 128, 4, 5, True), gemm(128, 128, 4, 3, True)),
        (gemm(64, 256, 4, 3, True), gemm(128, 64, 4, 4, True)),
        (gemm(128, 128, 4, 3, True), gemm(128, 64, 4, 4, False)),
    ]
    if block_m <= _SKINNY_ROWS:
        yield from (_tiles(target, paths[0], block_m, *gemms) for gemms in skinny)
        yield from (_tiles(target, path, block_m, *skinny[1]) for path in paths[1:])
        return
    wide, narrow = gemm(256, 64, 8, 4, True), gemm(128, 64, 4, 3, True)
    if block_m == 128:
        for gemms in (
            (wide, wide._replace(programs_per_unit=1)),
            (narrow, narrow),
            (wide, gemm(128, 64, 4, 5, True)),
        ):
            yield _tiles(target, "sorted", 128, *gemms, short_tiles=True)
    if block_m == 64 or _rows_per_expert(shape) < 128 or is_fp8:
        yield _tiles(target, "sorted", 64, gemm(128, 64, 4, 4, True), gemm(128, 64, 4, 4, True, 2))
    if block_m == 64:
        yield _tiles(target, "sorted", 64, *skinny[3], swap=True)
    if not target.has_tma:
        yield _tiles(target, "sorted", 128, *[gemm(128, 64, 8, 3, False)] * 2)
    if target.chip.matrix == "mfma":  # two waves on each SIMD
        yield _tiles(target, "sorted", block_m, narrow, narrow, waves_per_eu=2)


def _tiled_paths(shape: Shape) -> tuple[str, ...]:
    few = max_pairs(shape["m"], shape["top_k"]) <= MAX_UNSORTED_PAIRS
    return ("unsorted", "sorted") if few else ("sorted",)


def _tiled_axes(shape: Shape, target: Target) -> dict[str, tuple[Any, ...]]:
    block_m = _block_m(shape, 128)
    skinny = block_m <= 64
    each = (  # in the order of Gemm's fields
        (32, 64, 128, 256) if skinny else (64, 128, 256),
        (32, 64, 128, 256) if skinny else (32, 64, 128),
        (2, 4, 8),
        _rules(target).stages_axis,
        (False, True) if target.has_tma and not scheme_of(shape).is_packed else (False,),
        (0, 1, 2, 4),
    )
    return {
        "path": _tiled_paths(shape),
        "block_m": tuple(b for b in (16, 32, 64, 128) if block_m // 2 <= b <= 2 * block_m),
        "swap": (False, True) if skinny else (False,),
        "short_tiles": (False,) if skinny else (False, True),
        **stored_fields(each, each),
        "up_resident": (0,),
        **vendor_axes(target),
        **packed_axes(scheme_of(shape), target),
    }


def _promising_tiles(config: Config, shape: Shape, target: Target) -> bool:
    tiles, scheme = Tiles.read(config), scheme_of(shape)
    promotes = scheme.quantizes_activations or tiles.late_scales
    asynchronous = target.chip.matrix in ("wgmma", "tcgen05")
    for gemm, k in ((tiles.up, shape["k"]), (tiles.down, shape["n"])):
        buffers = gemm.num_stages - (not asynchronous)
        staged = buffers * gemm.stage_bytes(tiles.block_m, shape, target)
        accumulators = tiles.block_m * gemm.block_n * (1 + promotes)
        if scheme.is_packed and not is_promising(tiles.packed(gemm), scheme, target):
            return False
        if (
            staged * max(gemm.programs_per_unit, 1) > target.chip.shared_bytes
            or not 4 <= accumulators // (gemm.num_warps * target.chip.wave) <= 128
            or gemm.block_k > max(next_power_of_two(k), 128)
            or tiles.repeats_work(tiles.block_m, gemm.block_n, gemm.num_warps, target)
        ):
            return False
    return not asynchronous or tiles.swap or tiles.block_m >= 64


def _tokenwise_starts(shape: Shape, target: Target) -> Iterator[Config]:
    """Each thread gets the same number of bytes to load, whatever the weights' dtype."""
    up_k = min(max(next_power_of_two(shape["k"]), BLOCK), 2048)
    for warps, thread_bytes in ((4, 256), (8, 256), (2, 128), (8, 128)):
        weights = warps * target.chip.wave * thread_bytes // weight_bytes(shape)
        down_k = min(next_power_of_two(_down_k(shape)), 4096, max(weights // 2, BLOCK))
        up_n, down_n = (min(max(weights // k, 2), BLOCK) for k in (up_k, down_k))
        for path in _rules(target).tokenwise_paths:
            tiles = {"up_n": up_n, "up_k": up_k, "down_n": down_n, "down_k": down_k}
            yield Config({"path": path, "warps": warps, **tiles, **vendor_defaults(target)})


def _down_k(shape: Shape) -> int:
    return int(shape["top_k"] * cdiv(shape["n"], BLOCK) * BLOCK)


def _tokenwise_axes(target: Target) -> dict[str, tuple[Any, ...]]:
    block_n, block_k = (2, 4, 8, 16, 32), (512, 1024, 2048, 4096, 8192)
    matrix_unit = {name: (value,) for name, value in vendor_defaults(target).items()}
    return {
        "path": _rules(target).tokenwise_paths,
        "warps": (2, 4, 8, 16),
        "up_n": block_n,
        "up_k": block_k,
        "down_n": block_n,
        "down_k": block_k,
        **matrix_unit,
    }


def _promising_tokenwise(config: Config, shape: Shape, target: Target) -> bool:
    tiles = Tokenwise.read(config)
    threads = tiles.warps * target.chip.wave
    return all(
        32 <= gemm.block_n * gemm.block_k // threads <= 256
        and gemm.block_k <= max(next_power_of_two(k), 512)
        for gemm, k in ((tiles.up, shape["k"]), (tiles.down, _down_k(shape)))
    )


def _span(shape: Shape, block_k: int) -> int:
    """A work item of the down GEMM spans enough tiles to hide the latency of claiming it."""
    return min(next_power_of_two(cdiv(6 * block_k, shape["n"])), 4)


def _swapped_starts(shape: Shape) -> Iterator[Config]:
    """A tile is only as tall as its pairs, so a lower `block_m` gains nothing but stages."""
    wanted_m, span = max(_block_m(shape, 128), Swapped.band), min(_span(shape, Swapped.block_k), 2)
    config = Config(path="swapped", block_m=wanted_m, span=span)
    if wanted_m == 128:
        tall = config.but(block_m=160)  # mostly a percent ahead of 192, whose producer spills
        yield from (tall, tall.but(span=2 * span), config.but(block_m=192))
    yield config


def _streamed_starts(shape: Shape, target: Target) -> Iterator[Config]:
    line_k = 128 // weight_bytes(shape)  # one swizzled line of shared memory
    span = _span(shape, line_k)
    wanted_m, rows = _block_m(shape, 128), _rows_per_expert(shape)
    tiles = [(128, 256, line_k)] * (wanted_m >= 64) + [(64, 256, line_k)] * (rows <= 64)
    if wanted_m <= _SKINNY_ROWS and not scheme_of(shape).is_quantized:
        tiles.append((64, 128, 2 * line_k))
    for index, (block_m, block_n, block_k) in enumerate(tiles):
        config = Config(
            path="streamed", block_m=block_m, width=block_n, depth=block_k, stages=2,
            span=span, mixed=False,
        )  # fmt: skip
        config = config.but(stages=Streamed.read(config).max_stages(shape, target))
        yield config
        if index == 0:  # these share its binary
            yield from (config.but(mixed=True), config.but(span=2 * span))


def _streamed_axes() -> dict[str, tuple[Any, ...]]:
    return {
        "path": ("streamed",),
        "block_m": (64, 128),
        "width": (128, 256),
        "depth": (64, 128),
        "stages": (3, 4, 5, 6, 8),
        "span": (1, 2, 4, 8),
        "mixed": (False, True),
    }


def _promising_streamed(config: Config, shape: Shape, target: Target) -> bool:
    tiles = Streamed.read(config)
    return tiles.gemm.num_stages == tiles.max_stages(shape, target)
