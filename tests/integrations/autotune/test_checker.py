"""Which configs of an autotuned kernel pass: by its reference, or by the majority."""

import os
from functools import partial

import pytest
import torch
import triton
import triton.language as tl

import tuner
from tuner.core import registry
from tuner.core.miss import Miss
from tuner.integrations.autotune.compare import _partials_error
from tuner.worker.harness import Harness
from tuner.worker.verify import Wrong

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
RIGHT, SCALED, NAN, CLOBBERS = range(4)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr, shift: tl.constexpr = 0):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = 2 * tl.load(x + at) + shift
    if FAULT == 1:
        values *= 1.05
    if FAULT == 2:
        values = tl.where(at == 3, float("nan"), values)
    if FAULT == 3:
        tl.store(x + at, values)
    tl.store(out + at, values)


@triton.jit
def partials(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr, kind: tl.constexpr):
    values = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    if FAULT == 1:
        values = values * 1.5 + 1
    if kind == "max":
        tl.store(out + tl.program_id(0), tl.max(values))
    elif kind == "count":
        tl.store(out + tl.program_id(0), tl.sum((values > 0).to(tl.int32)))
    else:
        tl.store(out + tl.program_id(0), tl.sum(values))


@triton.jit
def narrow(x, out, n, BLOCK: tl.constexpr, FAULT: tl.constexpr, kind: tl.constexpr):
    """With a fault, a program takes only the first half of its block."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK // (1 + FAULT))
    values = tl.load(x + at)
    if kind == "clipped":
        tl.store(out + at, tl.minimum(values, 0.05))
    else:
        tl.store(out + at, (values - tl.sum(values) / values.numel) * (1 + 1e-6 * BLOCK))


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Launches a kernel with one config for each fault. Returns the key of its miss."""
    monkeypatch.setenv("TUNER_HOME", str(tmp_path))

    def record(kernel, faults, *arguments, dtype=torch.float32, grid=None, hook=None, **options):
        for old in tmp_path.glob("spool/*.json"):
            old.unlink()
        configs = [
            triton.Config({"BLOCK": 16 << n, "FAULT": fault}, pre_hook=hook)
            for n, fault in enumerate(faults)
        ]
        x, out = torch.ones(256, device=DEVICE), torch.zeros(256, dtype=dtype, device=DEVICE)
        tuned = tuner.autotune(configs, ["n"], **options)(kernel)
        tuned[grid or (lambda meta: (256 // meta["BLOCK"],))](x, out, 256, **dict(arguments))
        (miss,) = tmp_path.glob("spool/*.json")
        return Miss.decode(miss.read_bytes()).key

    return record


def verdicts(key):
    """Whether each config passes, in the declared order; and the disagreements by block size."""
    tunable = registry.of(key)
    harness, passed = Harness(tunable, key.bucket, DEVICE), []
    for config in sorted(tunable.space(key.bucket, None).starts, key=lambda c: c["BLOCK"]):
        try:
            harness.check(config)
        except Wrong:
            passed.append(False)
        else:
            passed.append(True)
    return passed, {config["BLOCK"]: detail for config, detail in harness.disagreements.items()}


def in_place(x, out, n):
    out[:n] = 2 * x[:n]


def scaled_by(factor, x):
    return factor * x


@pytest.mark.parametrize(
    "reference",
    [
        in_place,
        lambda x: 2 * x,
        lambda source, target: target.copy_(2 * source),
        lambda shift, x: {"out": 2 * x + shift},
        lambda *arguments: (2 * arguments[0],),
        lambda out, **others: torch.mul(others["x"], 2, out=out),
        partial(scaled_by, 2),
    ],
)
def test_with_a_reference_a_wrong_majority_loses(record, reference):
    key = record(double, [SCALED, SCALED, CLOBBERS, RIGHT, NAN], reference=reference)
    assert verdicts(key) == ([False, False, False, True, False], {})


def test_changing_the_reference_outdates_winners(record):
    references = [None, in_place, partial(scaled_by, 2), partial(scaled_by, 3)]
    assert len({record(double, [RIGHT, RIGHT], reference=each).source for each in references}) == 4


def test_a_buffer_that_the_kernel_restores_is_scratch_unless_the_reference_writes_it(record):
    key = record(double, [CLOBBERS, SCALED], reference=in_place, restore_value=["x", "out"])
    assert verdicts(key)[0] == [True, False]


def test_a_reference_may_follow_the_config(record):
    def sums(x, out, n, BLOCK):
        out[: n // BLOCK] = x.view(-1, BLOCK).sum(1)

    key = record(partials, [SCALED, RIGHT, RIGHT], ("kind", "sum"), reference=sums)
    assert verdicts(key)[0] == [False, True, True]


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (lambda x: None, "neither writes nor returns"),
        (lambda x: x.nothing, "its reference failed: .*nothing"),
        (lambda x: x[:7], "its reference failed"),
        (lambda x: (x, x), "returns 2 tensors, and the kernel writes out"),
        (lambda x: x * float("nan"), "gives NaN"),
    ],
)
def test_a_faulty_reference_is_named_and_bans_nothing(record, reference, message):
    with pytest.raises(tuner.TunerError, match=message):
        verdicts(record(double, [RIGHT, RIGHT], reference=reference))


@pytest.mark.parametrize("reference", [3, double, lambda out, typo: None, lambda *, typo: None])
def test_a_reference_that_cannot_take_the_arguments_is_refused(reference):
    with pytest.raises(tuner.BadInput, match="reference must"):
        tuner.autotune([], ["n"], reference=reference)(double)


def test_without_a_reference_every_outvoted_config_is_named(record):
    passed, disagreements = verdicts(record(double, [SCALED, RIGHT, SCALED, SCALED, RIGHT]))
    assert passed == [True, False, True, True, False]
    detail = "it differs by 0.048 from the result of 3 of the 5 configs compared"
    assert disagreements == {32: detail, 256: detail}


def test_nan_is_never_agreement(record):
    passed, disagreements = verdicts(record(double, [NAN, NAN, RIGHT]))
    assert passed == [False, False, True]
    assert disagreements.keys() == {16, 32}
    with pytest.raises(tuner.TunerError, match="writes NaN"):
        verdicts(record(double, [NAN, NAN]))


@pytest.mark.parametrize(
    ("kind", "dtype", "hook"),
    [
        ("sum", torch.float32, None),
        ("sum", torch.bfloat16, lambda named: named["out"].zero_()),
        ("max", torch.float32, None),
        ("count", torch.int32, None),
    ],
)
def test_partial_results_agree_if_they_reduce_to_the_same(record, kind, dtype, hook):
    key = record(partials, [RIGHT, SCALED, RIGHT, RIGHT], ("kind", kind), dtype=dtype, hook=hook)
    passed, disagreements = verdicts(key)
    assert (passed, [*disagreements]) == ([True, False, True, True], [32])


def test_an_output_that_is_cut_short_is_no_partial_result(record):
    def grid(meta):
        return ((128 if meta["BLOCK"] == 64 else 256) // meta["BLOCK"],)

    assert verdicts(record(double, [RIGHT] * 3, grid=grid))[0] == [True, True, False]


@pytest.mark.parametrize("kind", ["clipped", "centered"])
def test_an_output_with_gaps_is_no_partial_result(record, kind):
    key = record(narrow, [0, 1], ("kind", kind))
    assert verdicts(key)[0] == [True, False]


@pytest.mark.parametrize("sign", [1, -1])
def test_partial_extremes_are_those_of_groups_and_not_a_sample(sign):
    def error(coarse, fine):
        before = torch.zeros(len(fine))
        views = [torch.cat([sign * coarse, before[len(coarse) :]]), sign * fine, before]
        return _partials_error(views, (len(coarse),), (len(fine),))

    random = torch.Generator().manual_seed(0)
    for length in range(5, 200):
        fine = torch.randn(length, generator=random)
        assert error(torch.stack([group.max() for group in fine.split(4)]), fine) == 0
    samples = torch.randn(100, 1024, generator=random)
    assert sum(error(fine[::2], fine) < 1e-3 for fine in samples) < 5
