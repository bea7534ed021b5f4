"""A compile worker must build the very binaries that a launch in another process asks for."""

import json

SCRIPT = """
import json, sys
from tuner import Target
from tuner.core import registry
from tuner.kernels.runtime import binaries

side, cases = json.load(sys.stdin)
target, found = Target.parse("sm_90:132"), {}
if side == "launch":
    from tuner.kernels.runtime import binding, launcher

    binding.target_of = lambda device: target
    launcher.DirectLauncher.load = lambda self: None
    launcher.DirectLauncher.launch = lambda self, *_: launched.extend(self.signatures)
for kernel, fields in cases:
    tunable = registry.find(kernel)
    shape = tunable.bucket(tunable.shape({**fields, "dtype": "bf16"}))
    configs = [tunable.default(shape, target), *tunable.space(shape, target).starts]
    configs = [c for c in configs if c.backend == "triton" and tunable.allows(c, shape, target)]
    inputs = side == "launch" and tunable.inputs(shape, "cpu")
    for config in configs[:: 1 if side == "launch" else -1]:
        launched = found[f"{kernel} {fields} {config.text}"] = []
        if side == "launch":
            tunable.run(inputs, config)
            continue
        call = tunable.with_outputs(tunable.example(shape, target))
        plan = tunable.plan(call, config, target)
        launched += (each.signature for each in binaries.specializations(plan, call, target))
print(json.dumps(found))
"""
HEADS = {"heads": 8, "kv_heads": 2, "head_dim": 128, "page": 16}
CASES = [
    *(["linear", {"m": m, "n": 256, "k": 1024}] for m in (2, 512)),
    ["linear", {"m": 16, "n": 256, "k": 1024, "quant": "fp8_block"}],
    ["attention", {"seqs": 4, "q_len": 1, "kv_len": 1024, **HEADS}],
    ["attention", {"seqs": 1, "q_len": 512, "kv_len": 512, **HEADS}],
    *(["moe", {"m": m, "experts": 8, "n": 128, "k": 256, "top_k": 2}] for m in (1, 16, 1024)),
]


def test_binaries_have_the_same_keys_whatever_a_process_has_used_before(site):
    answers = []
    for side, cases in (("launch", CASES), ("compile", CASES[::-1])):
        process = site.spawn("-c", SCRIPT, TRITON_INTERPRET="0")
        printed, errors = process.communicate(json.dumps([side, cases]))
        assert process.returncode == 0, errors
        answers.append(json.loads(printed))
    assert all(answers[0].values())
    assert answers[0] == answers[1]
