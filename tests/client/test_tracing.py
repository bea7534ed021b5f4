"""`tuner.lookup` inside `torch.compile(fullgraph=True)`."""

import pytest
import torch

import tuner

pytestmark = pytest.mark.slow

H100 = "sm_90:132"


@pytest.fixture
def compiled(site, monkeypatch):
    """Compiles a function, and counts its graphs in `compiled.graphs`."""
    monkeypatch.setenv("TUNER_HOME", str(site.home))
    monkeypatch.setenv("TUNER_BACKENDS", "triton")  # or `linear` gets BLAS, which has no fields
    monkeypatch.setattr("tuner.client.lookup._selectors", {})
    torch.compiler.reset()

    def backend(graph, _inputs):
        compile_.graphs += 1
        return graph

    def compile_(function, **options):
        return torch.compile(function, backend=backend, fullgraph=True, **options)

    compile_.graphs = 0
    return compile_


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_choice_can_be_used_and_returned(site, compiled, dynamic):
    def scale(block_m, block_n, **_others):
        return block_m * block_n

    def use(x):
        m, k = x.shape
        choice = tuner.lookup("linear", m=m, n=64, k=k, dtype=x.dtype, device=x.device)
        config, source = tuner.lookup("linear", m=512, n=k, k=k, dtype="bf16", device=H100)
        if source == "default" and config.backend == "triton" and "block_k" in config:
            x = x + scale(**config) + config.but(block_k=3)["block_k"] + config.get("none", 1)
        return x + choice.config["block_m"], choice

    x = torch.zeros(5, 32, dtype=torch.float32)
    result, choice = compiled(use, dynamic=dynamic)(x)
    assert len(list(site.home.glob("spool/*.json"))) == 2
    assert torch.equal(result, use(x)[0])
    assert choice == use(x)[1] and type(choice.config) is tuner.Config


def test_dynamic_sizes_share_a_graph_within_a_bucket_only(compiled):
    def use(x):
        m, k = x.shape
        config = tuner.lookup("linear", m=m, n=4096, k=k, dtype="bf16", device=H100).config
        return x + config["block_m"] + 1000 * config["split_k"]

    function = compiled(use, dynamic=True)
    for m, k, graphs in [(17, 8, 1), (32, 8, 1), (33, 8, 2), (20, 8, 2), (16, 8, 3), (16, 2048, 4)]:
        x = torch.zeros(m, k)
        assert torch.equal(function(x), use(x))
        assert compiled.graphs == graphs


def test_a_kernel_with_buckets_of_its_own_reports_the_keys_of_eager_calls(site, compiled):
    def use(x):
        seqs, q_len, kv_len = x.shape
        fields = {"heads": 8, "kv_heads": 2, "head_dim": 64, "dtype": "bf16", "device": H100}
        choice = tuner.lookup("attention", seqs=seqs, q_len=q_len, kv_len=kv_len, **fields)
        return x + choice.config["block_m"]

    function = compiled(use, dynamic=True)
    inputs = [torch.zeros(sizes) for sizes in [(3, 1, 300), (4, 1, 400), (3, 100, 700)]]
    results = list(map(function, inputs))
    reported = set(site.home.glob("spool/*.json"))
    assert all(map(torch.equal, results, map(use, inputs)))
    assert set(site.home.glob("spool/*.json")) == reported
    assert compiled.graphs == len(reported) == 2


def test_bad_input_is_named(compiled):
    function = compiled(lambda x: tuner.lookup("linear", m=-1, n=8, k=8, dtype=x.dtype))
    with pytest.raises(Exception, match="m must be a whole number from 0 to 2147483647, not -1"):
        function(torch.zeros(1))
