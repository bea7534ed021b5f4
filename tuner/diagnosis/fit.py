"""Whether configs fit a chip, found by compiling them as an application's launch would."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from itertools import groupby
from typing import Any, NamedTuple

from tuner import client
from tuner.core.errors import BadInput, quoted, summary
from tuner.core.fields import Shape, shape_text
from tuner.core.space import TRITON, Config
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
    source: str | None  # as a lookup's; None for a config that was given, or if the Tunable raised


class _Wanted(NamedTuple):
    config: Config
    source: str | None
    shapes: list[Shape]  # of the bucket that it serves, the largest first


def check_fit(
    shapes: Sequence[tuple[Tunable, Shape]],
    target: Target,
    compilers: Compilers,
    config: Config | None = None,
    *,
    every_binary: bool = False,
) -> list[Fit]:
    """Of each config that lookups give within each shape's bucket, or else of `config`.

    A config is compiled for the largest size that it serves, in each variant. With `every_binary`,
    also for smaller ones and for an engine's layouts. A shape whose Tunable raises does not fit.
    """
    started: list[tuple[Tunable, _Wanted, str | None, list[Future[Compiled]]]] = []
    for tunable, shape in shapes:
        if not tunable.compiles_ahead:
            raise BadInput(f"{tunable.name} cannot be compiled without its GPU")
        try:
            site = client.current().site(tunable, shape, target)
            default = Config(tunable.default(site.bucket, target))
            if config is None:
                wanted = _served(tunable, site, _Wanted(default, "default", [site.bucket]))
            else:
                wanted = [_Wanted(config, None, [site.bucket])]
            problems = [tunable.problem(each.config, site.bucket, target) for each in wanted]
            calls = [
                [] if problem else _calls(tunable, each, site.bucket, target, every_binary)
                for each, problem in zip(wanted, problems, strict=True)
            ]
        except Exception as error:  # a plugin's, which must not end the other shapes
            unknown = _Wanted(config or Config(), None, [shape])
            started.append((tunable, unknown, _raised(error), []))
            continue
        for each, problem, its_calls in zip(wanted, problems, calls, strict=True):
            if problem and config and _names_unknown_field(problem, config, default):
                raise BadInput(problem)
            work = [
                compilers.submit(site.key, each.config, shape=size, call=call)
                for size, call in its_calls
            ]
            started.append((tunable, each, problem, work))
    return [_fit(*each) for each in started]


def compile_steps(
    steps: Sequence[tuple[Tunable, Shape]], target: Target, compilers: Compilers
) -> list[Fit]:
    """In an engine's layouts. Lengths of keys are left out, since no binary depends on them.

    Returns the first step at which each error was raised.
    """
    work = {}
    failed: dict[str, Fit] = {}
    for tunable, shape in steps:
        try:
            site = client.current().site(tunable, shape, target)
            config = site.choice().config
            kind = config, shape_text({**shape, "kv_len": 0, "q_tokens": 0})
            if config.backend != TRITON or kind in work:
                continue
            calls = list(tunable.likely_calls(shape, target))
        except Exception as error:
            problem = _raised(error)
            failed.setdefault(problem, _fit(tunable, _Wanted(Config(), None, [shape]), problem, []))
        else:
            work[kind] = [compilers.submit(site.key, config, call=call) for call in calls]
    wait(each for futures in work.values() for each in futures)
    return list(failed.values())


def _raised(error: Exception) -> str:
    return f"its Tunable raised {summary(error)}"


def _calls(
    tunable: Tunable, wanted: _Wanted, bucket: Shape, target: Target, every_binary: bool
) -> list[tuple[Shape, Any]]:
    if wanted.config.backend != TRITON:
        return []
    calls: list[tuple[Shape, Any]] = [
        (variant, None)
        for size in (wanted.shapes if every_binary else wanted.shapes[:1])
        for variant in (size, *tunable.variants(size))
    ]
    if every_binary:
        calls += [(bucket, call) for call in tunable.likely_calls(bucket, target)]
    return calls


def _served(tunable: Tunable, site: client.Site, default: _Wanted) -> list[_Wanted]:
    top, field = site.bucket, tunable.split_field
    shapes = [top, *tunable.shapes_to_race(top)]
    if field is not None:
        sizes = range(tunable.low_end(top)[field], top[field] + 1)
        for _, run in groupby(sizes, site.choice):
            alike = list(run)
            shapes += [{**top, field: size} for size in (alike[0], alike[-1])]
        shapes.sort(key=lambda shape: -shape[field])
    shapes = list({shape_text(shape): shape for shape in shapes}.values())
    found: dict[Config, _Wanted] = {}
    for shape in shapes:
        config, source = site.choice(tunable.split_field_value(shape))
        found.setdefault(config, _Wanted(config, source, [])).shapes.append(shape)
    libraries = [each for each in found.values() if each.config.backend != TRITON]
    if libraries and libraries[0].source == "default":  # of an untuned shape, Triton's is asked
        return [default._replace(shapes=shapes)]
    if libraries:  # the default stands in for one during a capture
        found[default.config] = found.get(default.config, default)._replace(shapes=shapes)
    return list(found.values())


def _names_unknown_field(problem: str, config: Config, default: Config) -> bool:
    """A Tunable does not list its configs' fields, but quotes one that it does not have."""
    return any(quoted(name) in problem for name in config.keys() - default.keys())


def _fit(
    tunable: Tunable, wanted: _Wanted, problem: str | None, work: list[Future[Compiled]]
) -> Fit:
    compiled, shape = [each.result() for each in work], wanted.shapes[0]
    binaries = [binary for each in compiled for binary in each.binaries]
    problem = problem or next((each.problem for each in compiled if each.problem), None)
    if work and not problem and not binaries and tunable.has_own_incumbent:
        problem = "nothing was compiled, since the engine's launcher does not run here"
    return Fit(
        tunable.name,
        shape,
        wanted.config,
        shared_bytes=max((binary.shared_bytes for binary in binaries), default=None),
        fits=problem is None,
        spills=max((b.spills for b in binaries if b.spills is not None), default=None),
        registers=max((b.registers for b in binaries if b.registers), default=None),
        waves_per_simd=min((b.waves_per_simd for b in binaries if b.waves_per_simd), default=None),
        matrix_unit=any(binary.matrix_unit for binary in binaries),
        problem=problem,
        source=wanted.source,
    )
