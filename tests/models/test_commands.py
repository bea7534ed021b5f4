"""`tuner plan` and `tuner tune --model`, on a model small enough for the interpreter."""

import signal

import pytest
from support.installation import finish

from tuner.core.fields import shape_text
from tuner.core.key import Key
from tuner.daemon.foreground import Estimate
from tuner.db.queue import Job, State

# The cheapest model there is: one token through qkv_proj, o_proj, an MLP and attention.
TINY = {
    "model_type": "bert",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1,
    "torch_dtype": "float16",
}
OPTIONS = "--max-num-batched-tokens 1 --model"
STUCK_IN_THE_SECOND_JOB = """
    import signal
    from tuner.worker.harness import Harness

    def audit(*arguments, stock=Harness.audit):
        Harness.check = lambda *_: signal.pause()
        return stock(*arguments)

    Harness.audit = audit
"""


def test_the_plan_says_that_hopper_keeps_linears_with_zero_points(site, model):
    path = model(quantization_config={"quant_method": "awq"})

    def reasons(**variables):
        rows = site.json(
            "plan --target sm_90:132 --max-num-batched-tokens 1 --model", path, **variables
        )
        return {row["reason"] for row in rows if not row["served"]}

    (reason,) = reasons()
    assert "zero points" in reason and "TUNER_VLLM names linear" in reason
    assert not reasons(TUNER_VLLM="linear")


@pytest.mark.slow
def test_an_interrupted_run_keeps_its_winners_and_the_next_one_does_the_rest(
    site, model, in_timing_workers
):
    site.configure(trials=1)
    path = model(**TINY)
    planned = site.json(f"plan {OPTIONS}", path)
    assert [row["source"] for row in planned] == ["default"] * 5
    assert not site.home.joinpath("spool").exists()

    stuck = in_timing_workers(site, STUCK_IN_THE_SECOND_JOB)
    run = site.spawn("-m", "tuner", "tune", *OPTIONS.split(), path, **stuck)
    first = next(line for line in run.stderr if line.startswith("[1/5]"))
    run.send_signal(signal.SIGINT)
    stopped = finish(run, status=1)
    assert shape_text(planned[0]["shape"]) in first
    assert "the same command goes on" in stopped.stderr
    (kept,) = site.json("list")
    assert "1/5" in stopped.stdout

    resumed = site.run(f"tune {OPTIONS}", path)
    assert "4 shapes to tune, 1 tuned before" in resumed.stderr
    assert "left" in resumed.stderr
    winners = site.json(f"tune {OPTIONS}", path)
    assert kept in winners
    (qkv,) = (winner for winner in winners if winner["shape"].get("n") == 48)
    (row,) = (line.split() for line in resumed.stdout.splitlines() if "qkv_proj" in line)
    assert row[2:5] == ["1/1", f"{qkv['default_us']:.1f}", f"{qkv['time_us']:.1f}"]
    assert "5 shapes on cpu: 5 tuned" in site.run(f"plan {OPTIONS}", path).stdout

    # With two tokens there is more to do, and no time for it.
    spent = site.run("tune --budget 0 --max-num-batched-tokens 2 --model", path)
    assert "the budget is spent" in spent.stderr
    assert len(site.json("list")) == 5


def test_a_budget_that_tunes_nothing_is_a_failure(site, model):
    stderr = site.run(f"tune --budget 0 {OPTIONS}", model(**TINY), status=1).stderr
    assert "the budget ran out before any shape was tuned" in stderr


def test_shapes_that_cannot_be_tuned_here_are_named(site, model):
    stderr = site.run(f"tune --budget 0 {OPTIONS}", model(), status=1).stderr
    assert "more cannot be tuned: it is too large for Triton's interpreter" in stderr


def test_plan_names_what_it_leaves_out_beside_its_data(site, model):
    path = model(quantization_config={"quant_method": "gptq", "bits": 3})
    shown = site.run("plan --all --target sm_90:132 --max-model-len 1K --model", path)
    assert "int3 (gptq)" in shown.stderr
    assert "q_len=1 kv_len=1024 " in shown.stdout


@pytest.mark.slow
def test_plan_marks_what_the_server_keeps_and_warns_of_the_targets_dtypes(site, model):
    words = f"plan --quantization fp8 --target sm_80:108 {OPTIONS}"
    rows = site.json(words, model())
    assert {row["layers"][0] for row in rows if row["served"]} == {"attention", "lm_head"}
    assert all(row["served"] == (row["reason"] is None) for row in rows)
    shown = site.run(words, model())
    assert "warning: sm_80 cannot multiply fp8" in shown.stderr
    assert "4 are not served: quantized linear layers" in shown.stdout
    assert all(row["served"] for row in site.json(words, model(), TUNER_VLLM="linear"))


@pytest.mark.slow
def test_tune_skips_what_the_server_keeps_unless_it_is_asked(site, model):
    path, words = model(**TINY), f"tune --budget 0 --quantization fp8 {OPTIONS}"
    skipped = site.run(words, path, status=1).stderr
    assert "4 shapes are skipped" in skipped
    assert "1 shapes to tune" in skipped
    assert "5 shapes to tune" in site.run(words, path, "--unserved", status=1).stderr
    page = site.run(f"report - --quantization fp8 {OPTIONS}", path).stdout
    assert "attention" in page and "qkv_proj" not in page


@pytest.mark.slow
def test_draft_tokens_reach_the_plan(site, model):
    rows = site.json("plan --draft-tokens 3 --model", model())
    assert 4 in {row["shape"].get("q_len") for row in rows}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("plan", "--model is needed"),
        ("plan --model x.json --max-model-len long", "is not a length"),
        ("tune", "give one of"),
        ("tune toy m=1 n=1 --unserved", "--unserved goes with --model"),
        ("tune toy m=1 n=1 --model x.json", "give one of"),
        ("tune toy m=1 n=1 --tp 2", "--tp goes with --model"),
    ],
)
def test_refusals(site, words, cause):
    assert cause in site.refusal(words)


def test_the_estimate_knows_kernels_apart_and_that_jobs_overlap():
    keys = [Key("cpu", kernel, str(i), "", "") for kernel in ("quick", "slow") for i in range(3)]
    estimate = Estimate(began=0)

    def note(key, state, now):
        estimate.note(Job(key, state, 0, 1, 0, None, None, 0), now)

    for key in (keys[0], keys[3]):
        note(key, State.RUNNING, 0)
    assert estimate.seconds_left(keys, 1) is None
    note(keys[0], State.DONE, 2)
    note(keys[3], State.DONE, 10)
    # Twelve seconds of work took ten on the clock.
    assert estimate.seconds_left(keys[1:3], 10) == pytest.approx(4 * 10 / 12)
    assert estimate.seconds_left(keys[4:], 10) == pytest.approx(20 * 10 / 12)
