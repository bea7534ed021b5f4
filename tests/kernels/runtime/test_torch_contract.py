"""What every family owes to torch: `out=`, autograd, tracing, and tensors of unusual kinds."""

import pytest
import torch
from support.kernels import DEVICE
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor

from tuner import BadInput, kernels


def rand(*shape):
    return torch.randn(*shape, device=DEVICE)


def linear():
    return kernels.linear, {"x": rand(5, 24), "w": rand(12, 24), "bias": rand(12)}


def moe():
    ids = torch.tensor([[0, 1], [3, 2]], device=DEVICE)
    return kernels.fused_moe, {
        "x": rand(2, 24), "w1": rand(4, 32, 24), "w2": rand(4, 24, 16), "w1_bias": rand(4, 32),
        "topk_weights": rand(2, 2), "topk_ids": ids, "global_num_experts": None,
    }  # fmt: skip


def attention():
    starts = torch.tensor([0, 3], dtype=torch.int32, device=DEVICE)
    return kernels.flash_attn_varlen_func, {
        "q": rand(3, 2, 16), "k": rand(3, 2, 16), "v": rand(3, 2, 16), "s_aux": rand(2),
        "cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 3, "max_seqlen_k": 3,
    }  # fmt: skip


@pytest.fixture(params=[linear, moe, attention])
def call(request):
    return request.param()


def floats_of(arguments):
    return [
        n for n, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()
    ]


def test_a_write_to_out_is_seen_by_autograd(call):
    kernel, arguments = call
    out = torch.ones_like(kernel(**arguments))
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    kernel(**arguments, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_out_held_gets_no_gradient_through_the_result():
    kernel, arguments = linear()
    earlier = rand(5, 12).requires_grad_()
    kernel(**arguments, out=earlier * 2).sum().backward()
    assert not earlier.grad.any()


def test_requires_grad_changes_no_result_and_loses_no_gradient(call):
    kernel, arguments = call
    plain = kernel(**arguments)
    for name in floats_of(arguments):
        tracked = arguments[name].clone().requires_grad_()
        result = kernel(**{**arguments, name: tracked})
        assert torch.equal(result, plain)
        if kernel is kernels.linear:
            expected = torch.nn.functional.linear(*{**arguments, name: tracked}.values())
            gradients = (torch.autograd.grad(each.sum(), tracked) for each in (result, expected))
            torch.testing.assert_close(*gradients)
        else:
            with pytest.raises(BadInput, match=f"no gradient for {name} "):
                result.sum().backward()


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_padding_rows_of_out_are_kept_when_torch_sees_the_call(compiled):
    kernel, arguments = attention()
    if compiled:
        kernel = torch.compile(kernel, fullgraph=True, backend="aot_eager")
    out = torch.full((7, 2, 16), 7.0, device=DEVICE)
    q = torch.cat([arguments["q"], rand(4, 2, 16)]).requires_grad_()
    kernel(**{**arguments, "q": q}, out=out)
    torch.testing.assert_close(out[:3], kernels.flash_attn_varlen_func(**arguments))
    assert (out[3:] == 7).all()


@pytest.mark.slow
def test_a_kernel_without_a_backward_pass_compiles_and_raises_only_in_that_pass():
    kernel, arguments = moe()
    arguments["w1"] = torch.nn.Parameter(arguments["w1"])
    result = torch.compile(kernel, fullgraph=True, backend="aot_eager")(**arguments)
    assert torch.equal(result, kernel(**arguments))
    with pytest.raises(BadInput, match="no gradient for w1"):
        result.sum().backward()


def test_a_lazily_negated_tensor_counts_by_its_values(call):
    kernel, arguments = call
    for name in floats_of(arguments):
        pairs = torch.complex(arguments[name], -arguments[name])
        kernel(**{**arguments, name: pairs.imag})  # the same layout, without the flag
        assert pairs.conj().imag.is_neg()
        result = kernel(**{**arguments, name: pairs.conj().imag})
        torch.testing.assert_close(result, kernel(**arguments), atol=1e-3, rtol=1e-4)


def test_a_lazily_negated_out_holds_the_result(call):
    kernel, arguments = call
    expected = kernel(**arguments)
    out = torch.complex(expected, expected).zero_().conj().imag
    assert kernel(**arguments, out=out) is out
    assert torch.equal(out, expected)


def test_a_wrapper_subclass_is_unwrapped_by_torch():
    kernel, arguments = linear()
    x = arguments.pop("x")
    both = kernel(TwoTensor(x, 2 * x), **arguments)
    assert torch.equal(both.a, kernel(x, **arguments))
    assert torch.equal(both.b, kernel(2 * x, **arguments))


def test_meta_tensors_give_a_meta_result(call):
    kernel, arguments = call
    expected = kernel(**arguments)
    result = kernel(**{n: v.to("meta") if torch.is_tensor(v) else v for n, v in arguments.items()})
    assert (result.is_meta, result.shape) == (True, expected.shape)


def freed(tensor):
    copy = tensor.clone()
    copy.untyped_storage().resize_(0)
    return copy


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize(
    "change",
    [
        lambda t: t.to_sparse(),
        lambda t: torch.nested.as_nested_tensor(list(t)),
        lambda t: t.to("meta"),
        lambda t: t.tolist(),
        freed,
    ],
)
def test_other_kinds_of_tensor_are_refused_by_name(call, change):
    kernel, arguments = call
    kernel(**arguments)
    name = floats_of(arguments)[1]
    with pytest.raises(BadInput, match=rf"\b{name} (must be|is on|has no)"):
        kernel(**{**arguments, name: change(arguments[name])})


def test_forward_mode_and_function_transforms_are_refused_by_name(call):
    kernel, arguments = call
    name = floats_of(arguments)[0]

    def of(tensor):
        return kernel(**{**arguments, name: tensor}).sum()

    first = arguments[name]
    with forward_ad.dual_level():
        assert torch.equal(of(first), kernel(**arguments).sum())
        with pytest.raises(BadInput, match=f"{name} has a tangent"):
            of(forward_ad.make_dual(first, first))
    for transformed, argument in ((torch.func.grad(of), first), (torch.vmap(of), first[None])):
        with pytest.raises(BadInput, match=f"{name} has no memory"):
            transformed(argument)


def test_an_out_of_any_layout_holds_the_result(call):
    kernel, arguments = call
    expected = kernel(**arguments)
    out = torch.zeros(expected.shape[::-1], device=DEVICE).permute(*range(expected.ndim)[::-1])
    assert kernel(**arguments, out=out) is out
    torch.testing.assert_close(out, expected)


def test_bad_options_get_the_same_error_under_autograd():
    kernel, arguments = moe()
    for x in (arguments["x"], arguments["x"].clone().requires_grad_()):
        for option in ({"activation": ["silu"]}, {"gemm1_alpha": "1"}, {"config": {"a": []}}):
            with pytest.raises(BadInput, match=next(iter(option))):
                kernel(**{**arguments, "x": x, **option})
