"""Attention and MoE winners beside the defaults that they replaced, on seeded steps of a server.

    TUNER_BACKENDS=triton python bench/real_batches.py CONFIG.json... [--seed 0] [--report-only]

Run it with --report-only, then `tuner wait`, then again to measure. The layers are those of the
models, at 1, 4 or 8 ranks. Sizes are log-uniform and not rounded, and lengths are ragged. Decodes
with draft tokens also run on FlashAttention-3, if vLLM is installed. A case under its floor is
timed again, and the mean of its runs counts. A ratio above 1 means that the winner is faster.
"""

import argparse
import operator
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle, islice, product
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import tuner
from tuner.benchmark import suite, workloads
from tuner.benchmark.peers import PEERS, Bind
from tuner.benchmark.worker import PUBLIC_CALLS
from tuner.core import registry
from tuner.core.target import CPU, Target
from tuner.devices import detect
from tuner.models import plan_model
from tuner.worker import measure
from tuner.worker.verify import Gate

_FLOORS = {"default": 1 / 1.03, "FlashAttention-3": 0.95}
_REPEATS = 2
_MAX_CACHED_TOKENS, _MAX_EXPERT_WEIGHTS = 2**19, 2**31

Layer = tuple[int, ...]


def layers_of(configs: Sequence[Path]) -> tuple[list[Layer], list[Layer]]:
    """Of attention: heads, KV heads, head size, window. Of MoE: experts, n, k, top-k."""
    attention, moe = set(), set()
    for config, ranks in product(configs, (1, 4, 8)):
        with suppress(tuner.BadInput):  # the model does not divide among so many
            for tunable, shape in plan_model(str(config), tp=ranks).shapes:
                if tunable.name == "moe":
                    moe.add(operator.itemgetter("experts", "n", "k", "top_k")(shape))
                elif shape.get("batch") == "decode" and shape["v_dim"] == shape["head_dim"]:
                    names = "heads", "kv_heads", "head_dim", "window"
                    attention.add(operator.itemgetter(*names)(shape))
    fitting = (layer for layer in moe if 3 * layer[0] * layer[1] * layer[2] <= _MAX_EXPERT_WEIGHTS)
    return sorted(attention), sorted(fitting)


def log_uniform(rng: random.Random, least: int, most: int) -> int:
    return round(least * (most / least) ** rng.random())


def draw_step(rng: random.Random, kind: str) -> list[suite.Sequences]:
    def decodes(count: int, queries: int) -> list[suite.Sequences]:
        longest = log_uniform(rng, 256, min(32768, _MAX_CACHED_TOKENS // count))
        others = (log_uniform(rng, longest // 8, longest) for _ in range(count - 1))
        return [(1, queries, keys) for keys in (longest, *others)]

    def prompts(count: int) -> list[suite.Sequences]:
        lengths = (log_uniform(rng, 17, 8192 // count) for _ in range(count))
        return [(1, n, n + rng.choice((0, log_uniform(rng, 64, 8192)))) for n in lengths]

    if kind == "decode":
        return decodes(log_uniform(rng, 1, 256), 1)
    if kind == "drafts":
        return decodes(log_uniform(rng, 1, 128), log_uniform(rng, 2, 16))
    if kind == "prefill":
        return prompts(log_uniform(rng, 1, 8))
    return prompts(rng.randint(1, 2)) + decodes(log_uniform(rng, 2, 128), 1)


def draw(configs: Sequence[Path], seed: int, batches: int, calls: int) -> Iterator[suite.Case]:
    rng, (attention, moe) = random.Random(seed), layers_of(configs)
    for kind in islice(cycle(("decode", "drafts", "prefill", "mixed")), batches):
        *heads, window = rng.choice(attention)
        case = suite.attention_case(kind, tuple(heads), *draw_step(rng, kind), window=window)
        size = "seqs={seqs} q_len={q_len} kv_len={kv_len} window={window}".format(**case.shape)
        yield case._replace(group=f"attention-{kind}", size=size)
    for _ in range(calls):
        yield suite.moe_case("MoE", log_uniform(rng, 1, 8192), *rng.choice(moe))


def ratios(case: suite.Case, target: Target, peers: Mapping[str, Bind]) -> dict[str, float]:
    """Each rival's time over that of what a call runs on."""
    device = "cpu" if target == CPU else "cuda"
    tunable, call = registry.find(case.kernel), PUBLIC_CALLS[case.kernel]
    default = tunable.default(tunable.bucket(case.shape), target)
    binds: dict[str, Callable[[Any], Any]] = {
        "tuner": lambda inputs: partial(call, **inputs),
        "default": lambda inputs: partial(call, **inputs, config=default),
        **peers,
    }
    sets = workloads.input_sets(case, device)
    gate = Gate(tunable.reference(sets[0]), tunable.tolerance(case.shape), 2e-2)
    timers = {}
    for name, bind in binds.items():
        timers[name] = measure.timer_for(operator.call, list(map(bind, sets)), device)
        gate.check(timers[name].output(), f"on {name}")
    runs = [measure.medians(timers)]
    rivals = timers.keys() - {"tuner"}
    if any(runs[0][name] / runs[0]["tuner"] < _FLOORS[name] for name in rivals):
        runs += (measure.medians(timers) for _ in range(_REPEATS))
    return {name: fmean(run[name] / run["tuner"] for run in runs) for name in sorted(rivals)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batches", type=int, default=60, help="of attention")
    parser.add_argument("--calls", type=int, default=40, help="of MoE")
    parser.add_argument("--report-only", action="store_true", help="only report the misses")
    arguments = parser.parse_args()
    cases = draw(arguments.configs, arguments.seed, arguments.batches, arguments.calls)
    if arguments.report_only:
        for case in cases:
            tuner.lookup(case.kernel, **case.shape)
        return
    target, flash, found = detect()[0].target, {}, defaultdict(list)
    try:
        flash["FlashAttention-3"] = PEERS["vllm_fa3"].load()
    except (ImportError, tuner.TunerError) as error:
        print(f"FlashAttention-3 is left out: {error}")
    for case in cases:
        its = ratios(case, target, flash if case.group == "attention-drafts" else {})
        source = tuner.lookup(case.kernel, **case.shape).source
        print(
            f"{case} ({source}):", *(f"{n} {r:.3f}" for n, r in its.items()), sep="  ", flush=True
        )
        for name, ratio in its.items():
            found[case.group, name].append(ratio)
    for (group, name), its in sorted(found.items()):
        print(f"{group}, {name}: geometric mean {geometric_mean(its):.3f}, least {min(its):.3f}")


if __name__ == "__main__":
    main()
