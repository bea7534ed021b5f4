"""The cost model's favourite at a size below the top of a bucket."""

from tuner import Config, Target
from tuner.kernels.moe.tunable import TUNABLE as MOE
from tuner.search.promotion import specialist


def test_a_config_that_the_model_cannot_rate_is_passed_over():
    target = Target.parse("sm_90:132")
    shape = MOE.shape({"m": 24, "experts": 128, "n": 768, "k": 2048, "top_k": 8, "dtype": "bf16"})
    model, default = MOE.search_cost_model(shape, target), MOE.default(shape, target)
    clumsy = Config({**default, "up_n": 16, "up_k": 16, "down_n": 16, "down_k": 16})
    partial = Config({name: value for name, value in default.items() if name != "up_tma"})
    assert MOE.allows(partial, shape, target)
    assert specialist(model, [partial, default], [partial, clumsy]) == default
    assert specialist(model, [default], [partial]) is None
