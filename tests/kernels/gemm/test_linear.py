from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kernels import (
    DEVICE,
    TOLERANCE,
    cross_compile,
    local_target,
    relative_error,
    sample_configs,
)

from tuner import BadInput, Config, Target, kernels
from tuner.core.home import Home
from tuner.core.key import Key
from tuner.core.trial import Winner
from tuner.db import Store
from tuner.kernels.gemm.tunable import TUNABLE

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SPLIT = {"block_m": 16, "block_n": 32, "block_k": 32, "split_k": 4, "swap": True}


def rand(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def exact(x, w, bias=None):
    product = torch.einsum("...k,nk->...n", x.double(), w.double())
    return product if bias is None else product + bias.double()


def assert_right(actual, x, w, bias=None):
    assert actual.dtype == x.dtype
    assert relative_error(actual, exact(x, w, bias)) < TOLERANCE[x.dtype]


LAYOUTS = {
    "dense": lambda t: t,
    "transposed": lambda t: t.T.contiguous().T,
    "padded": lambda t: torch.cat([t, t.new_full((len(t), 3), torch.nan)], 1)[:, : t.shape[1]],
    "stepped": lambda t: torch.stack([t, torch.full_like(t, torch.nan)], 2)[:, :, 0],
    "misaligned": lambda t: torch.cat([t.new_zeros(1), t.flatten()])[1:].view(t.shape),
}
layouts = st.sampled_from(sorted(LAYOUTS))


@settings(max_examples=60 if DEVICE == "cpu" else 20)
@given(
    m=st.integers(0, 70), n=st.integers(0, 90), k=st.integers(0, 200),
    dtype=st.sampled_from(DTYPES), biased=st.booleans(), of_x=layouts, of_w=layouts, of_out=layouts,
    config=st.none() | st.fixed_dictionaries({
        "block_m": st.sampled_from([16, 32, 64]), "block_n": st.sampled_from([16, 32, 64]),
        "block_k": st.sampled_from([16, 32, 64]), "split_k": st.sampled_from([1, 2, 3, 8]),
        "swap": st.booleans(),
    }),
)  # fmt: skip
def test_any_size_layout_and_tile(m, n, k, dtype, biased, of_x, of_w, of_out, config):
    x, w = LAYOUTS[of_x](rand(m, k, dtype=dtype)), LAYOUTS[of_w](rand(n, k, dtype=dtype))
    bias = rand(2 * n, dtype=dtype)[::2] if biased else None
    out = LAYOUTS[of_out](x.new_full((m, n), torch.nan))
    assert kernels.linear(x, w, bias, out=out, config=config) is out
    assert_right(out, x, w, bias)


@pytest.mark.parametrize("m", [3, 100, 300])
def test_across_the_space(m):
    target = Target.parse("sm_90:132") if DEVICE == "cpu" else local_target()
    shape = TUNABLE.shape({"m": m, "n": 200, "k": 328, "dtype": "bf16"})
    x, w, bias = rand(m, 328), rand(200, 328), rand(200)
    starts = [c for c in TUNABLE.space(shape, target).starts if c.backend == "triton"]
    starts = [c for c in starts if DEVICE != "cpu" or c["schedule"] != "specialized"]  # Gluon
    for config in [*starts[:4], *sample_configs(TUNABLE, shape, target, 5)]:
        assert_right(kernels.linear(x, w, bias, config=config), x, w, bias)


@pytest.mark.parametrize("shape", [(64,), (2, 3, 64), (1, 5, 1, 64), (2, 0, 64)])
def test_leading_dimensions(shape):
    x, w, bias = rand(*shape), rand(24, 64), rand(24)
    assert_right(kernels.linear(x, w, bias), x, w, bias)


def test_leading_dimensions_that_do_not_fold():
    x, w = rand(3, 4, 64).transpose(0, 1), rand(24, 64)
    out = x.new_empty(3, 4, 24).transpose(0, 1)
    assert kernels.linear(x, w, out=out) is out
    assert_right(out, x, w)


def test_expanded_input():
    x, w = rand(1, 64).expand(5, 64), rand(24, 64)
    assert_right(kernels.linear(x, w), x, w)


def test_out_may_be_the_input():
    x, w = rand(40, 128), rand(128, 128)
    before = x.clone()
    kernels.linear(x, w, out=x, config={"block_m": 16, "block_n": 16, "block_k": 32})
    assert_right(x, before, w)


def test_split_k_repeats_bit_for_bit():
    x, w = rand(5, 512), rand(96, 512)
    first = kernels.linear(x, w, config=SPLIT)
    for _ in range(3 if DEVICE == "cpu" else 500):
        assert torch.equal(kernels.linear(x, w, config=SPLIT), first)


def test_blas_backend():
    x, w, bias = rand(5, 64, dtype=torch.float32), rand(8, 64).float(), rand(8).float()
    assert_right(kernels.linear(x, w, bias, config={"backend": "blas"}), x, w, bias)


def test_autocast_changes_no_backend_s_dtype():
    x, w = rand(4, 32, dtype=torch.float32), rand(8, 32, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = [kernels.linear(x, w, config=config) for config in (None, {"backend": "blas"})]
    for result in results:
        assert_right(result, x, w)


def test_a_blas_winner_is_served_by_the_short_key(site, monkeypatch):
    monkeypatch.setenv("TUNER_HOME", str(site.home))
    TUNABLE.operator.bindings.clear()
    x, w, bias = rand(3, 56), rand(24, 56), rand(24)
    key = Key.of(
        TUNABLE, TUNABLE.shape({"m": 3, "n": 24, "k": 56, "dtype": "bf16"}), local_target()
    )
    with Store(Home(site.home)) as store:
        with store.database.write() as connection:
            store.results.put(
                connection, [(Winner(key, Config(backend="blas"), 1, 1, 0, ""), ["m"])]
            )
        store.publisher.publish()
    for _ in range(2):
        assert_right(kernels.linear(x, w), x, w)
        assert_right(kernels.linear(x, w, bias), x, w, bias)
    assert len(TUNABLE.operator.bindings) == 4  # each by its layout, and by its alias
    assert kernels.linear(x, w.clone().requires_grad_()).requires_grad
    with pytest.raises(BadInput, match="bias must be"):
        kernels.linear(x, w, bias[:1])


def test_bad_input_is_named_under_autograd_too():
    x, w = rand(4, 32), rand(8, 32).requires_grad_()
    for arguments in ({"config": "fast"}, {"out": 3}):
        with pytest.raises(BadInput, match=next(iter(arguments))):
            kernels.linear(x, w, **arguments)


def test_cpu_tensors_get_the_reference_whatever_autocast_says(site):
    code = """
        import torch
        from tuner import kernels
        x, w = torch.randn(4, 64), torch.randn(8, 64)
        with torch.autocast("cpu"):
            result = kernels.linear(x, w)
        assert (result - x @ w.T).abs().max() < 1e-4
    """
    site.python(code, TRITON_INTERPRET="0")


def test_gradients():
    x, w, bias = (
        rand(*s, dtype=torch.float32).requires_grad_() for s in ((2, 3, 32), (8, 32), (8,))
    )
    ours = torch.autograd.grad(kernels.linear(x, w, bias).square().sum(), (x, w, bias))
    theirs = torch.autograd.grad(exact(x, w, bias).square().sum(), (x, w, bias))
    for actual, expected in zip(ours, theirs, strict=True):
        assert relative_error(actual, expected) < 1e-4


def test_torch_compile_without_graph_breaks():
    def layer(x, w, bias, out):
        kernels.linear(x, w, out=out, config=SPLIT)
        return kernels.linear(x, w, bias).relu()

    compiled = torch.compile(
        layer, fullgraph=True, backend="aot_eager" if DEVICE == "cpu" else "inductor"
    )
    w, bias = rand(48, 128), rand(48)
    for m in (4, 9):
        x, out = rand(m, 128), rand(m, 48)
        assert relative_error(compiled(x, w, bias, out), exact(x, w, bias).relu()) < 5e-3
        assert_right(out, x, w)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (lambda: {"w": rand(8, 33)}, r"\[4, 32\] and \[8, 33\]"),
        (lambda: {"w": rand(8, 32).half()}, "x has dtype bf16, but w has fp16"),
        (lambda: {"x": rand(4, 32).double(), "w": rand(8, 32).double()}, "float64"),
        (lambda: {"bias": rand(9)}, r"bias must be bf16 \[8\]"),
        (lambda: {"out": rand(4, 9)}, r"out must be bf16 \[4, 8\]"),
        (lambda: {"out": rand(1, 8).expand(4, 8)}, "out is expanded"),
        (lambda: {"w": [[1.0]]}, "w must be a tensor"),
        (lambda: {"w": None}, "not None"),
        (lambda: {"w": torch.empty(8, 32, device="meta").bfloat16()}, "w is on meta"),
        (lambda: {"config": {**SPLIT, "block_m": 24}}, "block_m must be a power of two"),
        (lambda: {"config": {**SPLIT, "BLOCK": 1}}, "no field 'BLOCK'"),
        (lambda: {"config": {"block_m": 16}}, "lacks block_n, block_k"),
        (lambda: {"config": {"backend": "magic"}}, "backend must be one of triton, blas"),
        (lambda: {"config": "fast"}, "config must map names"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    with pytest.raises(BadInput, match=cause):
        kernels.linear(**{"x": rand(4, 32), "w": rand(8, 32), **arguments()})


def test_hopper_s_defaults_compile_and_fit():
    shapes = [{"m": m, "n": 896, "k": 4864, "dtype": "bf16"} for m in (2, 128, 4096)]
    shapes.append({**shapes[-1], "dtype": "fp32"})
    for (binary,) in cross_compile([("linear", shape, "sm_90", None) for shape in shapes]):
        assert binary["shared_bytes"] <= Target.parse("sm_90:132").chip.shared_bytes


@pytest.mark.gpu
def test_graphs_replayed_side_by_side_keep_their_own_counters():
    w, streams = rand(512, 4096), [torch.cuda.Stream() for _ in range(4)]
    xs = [rand(7, 4096) for _ in streams]
    expected = [kernels.linear(x, w, config=SPLIT) for x in xs]
    graphs, outputs = [torch.cuda.CUDAGraph() for _ in streams], []
    for graph, x in zip(graphs, xs, strict=True):
        with torch.cuda.graph(graph):
            outputs.append([kernels.linear(x, w, config=SPLIT) for _ in range(10)])
    for _ in range(50):
        for graph, stream, x, results in zip(graphs, streams, xs, outputs, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                results[0].copy_(kernels.linear(x, w, config=SPLIT))
    torch.cuda.synchronize()
    for results, wanted in zip(outputs, expected, strict=True):
        assert all(torch.equal(result, wanted) for result in results)


@pytest.mark.gpu
def test_first_call_during_capture():
    x, w = rand(11, 2056), rand(136, 2056)
    graph = torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.graph(graph):
            return kernels.linear(x, w)

    with ThreadPoolExecutor(1) as new_thread:  # which has no handle of BLAS
        out = new_thread.submit(capture).result()
    x.copy_(rand(11, 2056))
    graph.replay()
    assert_right(out, x, w)


@pytest.mark.gpu
def test_waits_for_the_kernel_that_writes_its_arguments():
    """Each call's weights are the output of the call before, which it is started alongside."""
    x, w = torch.eye(1024, device=DEVICE).bfloat16(), rand(1024, 1024)
    graph, result = torch.cuda.CUDAGraph(), kernels.linear(x, w).T.contiguous()
    with torch.cuda.graph(graph):
        for _ in range(20):
            result = kernels.linear(x, result)
    graph.replay()
    assert torch.equal(result, w)


@pytest.mark.gpu
def test_offsets_past_int32():
    w = torch.empty(270_000, 8192, dtype=torch.bfloat16, device=DEVICE).normal_()
    x = rand(3, 8192)
    assert_right(kernels.linear(x, w)[:, -500:], x, w[-500:])


@pytest.mark.gpu
def test_torch_compile_with_cuda_graphs():
    compiled = torch.compile(
        lambda x, w: kernels.linear(x, w, config={**SPLIT, "split_k": 8}) + 1,
        fullgraph=True, mode="reduce-overhead",
    )  # fmt: skip
    w = rand(64, 1024)
    for _ in range(4):
        x = rand(4, 1024)
        assert relative_error(compiled(x, w), exact(x, w) + 1) < 1e-2
