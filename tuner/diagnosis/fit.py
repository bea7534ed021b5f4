"""Whether configs fit a chip, found by compiling them as an application's launch would."""

from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from tuner.core.errors import BadInput, quoted
from tuner.core.fields import Shape
from tuner.core.key import Key
from tuner.core.space import Config
from tuner.core.target import Target
from tuner.core.tunable import Tunable
from tuner.daemon.compilers import Compiled, Compilers


class Fit(NamedTuple):
    kernel: str
    shape: Shape
    config: Config
    shared_bytes: int | None  # the most that one of its launches needs
    fits: bool
    spills: int | None
    registers: int | None
    waves_per_simd: int | None  # the fewest
    matrix_unit: bool
    problem: str | None


def check_fit(
    shapes: Sequence[tuple[Tunable, Shape]],
    target: Target,
    compilers: Compilers,
    config: Config | None = None,
) -> list[Fit]:
    """Of each shape's default, or of `config`."""
    started: list[tuple[Key, Config, Future[Compiled] | Compiled]] = []
    for tunable, shape in shapes:
        if not tunable.compiles_ahead:
            raise BadInput(f"{tunable.name} cannot be compiled without its GPU")
        key = Key.of(tunable, shape, target)
        default = Config(tunable.default(key.bucket, target))
        chosen = default if config is None else config
        problem = tunable.problem(chosen, key.bucket, target)
        if problem and config is not None and _names_unknown_field(problem, config, default):
            raise BadInput(problem)
        work = Compiled([], problem) if problem else compilers.submit(key, chosen)
        started.append((key, chosen, work))
    return [
        _fit(key, chosen, work if isinstance(work, Compiled) else work.result())
        for key, chosen, work in started
    ]


def _names_unknown_field(problem: str, config: Config, default: Config) -> bool:
    """A Tunable does not list its configs' fields, but quotes one that it does not have."""
    return any(quoted(name) in problem for name in config.keys() - default.keys())


def _fit(key: Key, config: Config, compiled: Compiled) -> Fit:
    binaries = compiled.binaries
    return Fit(
        key.kernel,
        key.bucket,
        config,
        shared_bytes=max((binary.shared_bytes for binary in binaries), default=None),
        fits=compiled.problem is None,
        spills=max((b.spills for b in binaries if b.spills is not None), default=None),
        registers=max((b.registers for b in binaries if b.registers), default=None),
        waves_per_simd=min((b.waves_per_simd for b in binaries if b.waves_per_simd), default=None),
        matrix_unit=any(binary.matrix_unit for binary in binaries),
        problem=compiled.problem,
    )
