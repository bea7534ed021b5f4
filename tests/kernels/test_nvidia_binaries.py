"""No binary is served in which a wgmma's registers can be overwritten while it reads them."""

import json

import pytest

# A gated TMA tile under `swap` has that race, unless the kernel waits.
_LOAD = """
    import json, torch
    from unittest.mock import patch
    from tuner import Config, Target, TunerError
    from tuner.compat import triton as compat
    from tuner.kernels.moe.tunable import TUNABLE
    from tuner.kernels.runtime import binaries, launcher, offline, sass

    compat.compile_for(target := Target("sm_90", 132))
    compat.load_kernel = lambda compiled: None
    shape = TUNABLE.shape(dict(m=16, experts=512, n=128, k=2048, top_k=10, dtype="bf16"))
    config = Config(
        block_m=16, path="unsorted", swap=True, up_tma=True, up_n=64, up_k=256, up_warps=4,
        up_stages=3, down_n=128, down_k=32,
    )
    call = TUNABLE.with_outputs(TUNABLE.example(shape, target))

    def refusal(step):
        try:
            step()
        except TunerError as error:
            return str(error)

    def application(plan):
        launcher._loaded.clear()  # as in a new process
        return launcher.Launcher(plan, call, [], target, torch.device("cpu"))

    sound, racy = (TUNABLE.plan(call, config, target) for _ in range(2))
    up = racy.needed[0].arguments
    up["C"] = up["C"]._replace(REGISTER_WGMMA=False)
    found = {
        "loaded": refusal(application(racy).load),
        "compiled": refusal(lambda: offline.compile_plan(racy, call, target)),
        "sound": refusal(application(sound).load),
        "ready": [application(each).is_ready() for each in (racy, sound)],
    }
    sass.leaves_operands_in_flight = lambda ptx: True  # so that the sound one needs a verdict too
    application(sound).load()
    with patch.object(sass, "disassemble", side_effect=TunerError("checked twice")):
        found["again"] = [refusal(application(each).load) for each in (racy, sound)]
    binaries.mark_ready(application(racy).signatures[0])  # as by a process with another ptxas
    found["marked"] = refusal(application(racy).load)
    print(json.dumps(found))
"""


@pytest.mark.slow
def test_a_race_is_refused_by_whoever_compiles_it_and_a_binary_is_checked_once(site):
    triton = {"TRITON_CACHE_DIR": str(site.home / "triton"), "TRITON_STORE_BINARY_ONLY": "1"}
    found = json.loads(site.python(_LOAD, TRITON_INTERPRET="0", **triton).stdout)
    refusal = "grouped_gemm can overwrite registers that a wgmma still reads"
    assert found == {
        "loaded": refusal, "compiled": refusal, "sound": None, "ready": [False, True],
        "again": [refusal, None], "marked": refusal,
    }  # fmt: skip
