import pytest
import torch
from support.kernels import DEVICE, local_target, relative_error
from support.packed import FORMATS, checkpoint, dequantized, layer, weights
from torch.utils._python_dispatch import TorchDispatchMode

from tuner import BadInput, Target, kernels
from tuner.core import registry
from tuner.kernels.quant import api
from tuner.kernels.quant.reference import unpack
from tuner.kernels.quant.scheme import SCHEMES
from tuner.kernels.runtime.tensors import operand_of

PACKED = [name for name, scheme in SCHEMES.items() if scheme.is_packed]


def test_the_tests_know_every_scheme():
    assert {quant for quant, _ in FORMATS} == set(PACKED)


@pytest.mark.parametrize("arch", ["sm_90:1", "sm_80:1", "gfx950:1"])
@pytest.mark.parametrize(("quant", "has_zeros"), FORMATS)
def test_packing_loses_nothing(quant, has_zeros, arch, monkeypatch):
    monkeypatch.setattr(api, "target_of", lambda _: Target.parse(arch))
    k = {"int4_channel": 50, "nvfp4": 48}.get(quant, 256)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        packed, meant = weights(quant, has_zeros, 3, 21, k, dtype=dtype)
        assert (packed.shape, packed.quant) == ((3, 21, k), quant)
        for data, matrix in zip(packed.data, meant, strict=True):
            assert torch.allclose(unpack(data, packed.packing).double(), matrix, 2e-7, 0)


def test_any_strides_are_packed_alike():
    given = checkpoint("int4_g32", True, 2, 10, 64)
    turned = {name: t.mT.contiguous().mT for name, t in given.items() if name != "scheme"}
    assert torch.equal(kernels.pack_weights(**turned).data, kernels.pack_weights(**given).data)


class _Largest(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self.sizes[storage.data_ptr(), storage.nbytes()] = storage.nbytes()
        return result


@pytest.mark.parametrize(("quant", "has_zeros"), FORMATS)
def test_weights_stay_as_small_as_they_came(quant, has_zeros):
    given = checkpoint(quant, has_zeros, 2, 256, 1024)
    size = sum(t.nbytes for t in given.values() if isinstance(t, torch.Tensor))
    with _Largest() as seen:
        packed = kernels.pack_weights(**given)
    to_whole_words = 5 * 2 * 256 * (quant == "int4_channel")  # of a row's one scale and zero
    assert packed.nbytes <= size + to_whole_words + 256
    held = {t.data_ptr() for t in (*given.values(), packed.data) if isinstance(t, torch.Tensor)}
    assert max(n for (at, _), n in seen.sizes.items() if at not in held) <= size / 8


def test_bad_checkpoints_are_named():
    int4, mx, nv = (checkpoint(q, q == "int4_g64", 2, 8, 128) for q in ("int4_g64", *PACKED[-2:]))
    codes, scales = int4["codes"], int4["scales"]
    for given, cause in (
        (int4 | {"scheme": "int3"}, "scheme must be one of int4, mxfp4, nvfp4"),
        (int4 | {"codes": codes.int()}, r"codes must be u8 .*not i32 \[2, 8, 64\]"),
        (int4 | {"codes": codes[0, 0]}, "codes must be u8"),
        (int4 | {"codes": [1]}, "codes must be a dense tensor"),
        (int4 | {"scales": None}, "scales must be a dense tensor"),
        (int4 | {"scales": scales.mT}, r"scales must .* \[2, 8, 4\] or \[2, 8, 2\] or \["),
        (int4 | {"scales": scales.double()}, "scales must be bf16 or fp16 or fp32"),
        (int4 | {"scales": scales / 0}, "scales must be finite"),
        (int4 | {"scales": scales * torch.nan}, "scales must be finite"),
        (int4 | {"scales": scales.clone().requires_grad_()}, "scales requires a gradient"),
        (int4 | {"zeros": int4["zeros"][:1]}, r"zeros must be u8 \[2, 8, 2\]"),
        (int4 | {"zeros": int4["zeros"].int()}, "zeros must be u8"),
        (int4 | {"zeros": int4["zeros"] | 0x80}, "zeros must be at most 16"),
        (int4 | {"global_scale": 2.0}, "global_scale goes with nvfp4"),
        (mx | {"zeros": mx["scales"]}, "zeros go with int4"),
        (mx | {"scales": mx["scales"].half()}, r"scales must be u8 \[2, 8, 4\]"),
        (mx | {"scales": mx["scales"] | 255}, "scales must be finite"),
        (mx | {"codes": codes[..., :24]}, "codes hold rows of 48 weights"),
        (nv | {"scales": nv["scales"].view(torch.uint8)}, "scales must be fp8"),
        (nv | {"global_scale": None}, "global_scale is needed for nvfp4"),
        (nv | {"global_scale": torch.ones(3)}, "global_scale must be one number, or one for each"),
    ):  # fmt: skip
        with pytest.raises(BadInput, match=cause):
            kernels.pack_weights(**given)


def test_calls_that_do_not_fit_are_named():
    w, _ = weights("int4_g32", False, 8, 64)
    x, one = torch.ones(2, 64, dtype=torch.bfloat16, device=DEVICE), torch.ones((), device=DEVICE)
    tile = {"block_m": 16, "block_n": 16, "block_k": 32}
    for given, cause in (
        ({"x": x[:, :32]}, r"not \[2, 32\] and \[8, 64\]"),
        ({"x": x.float()}, "int4_g32 goes with bf16 or fp16 activations"),
        ({"w_scale": one}, "packed weights hold their scales"),
        ({"w": kernels.PackedWeights(w.data[:-16], w.packing)}, "not as pack_weights made it"),
        ({"w": kernels.PackedWeights(w.data, "int4")}, "does not describe weights"),
        ({"config": {"backend": "blas"}}, "takes no int4_g32"),
        ({"config": tile | {"block_k": 16}}, "block_k must be at least 32"),
        ({"config": tile | {"schedule": "descriptors"}}, "takes no int4_g32"),
        ({"config": tile | {"late_scales": True}}, "late_scales needs swap"),
    ):
        with pytest.raises(BadInput, match=cause):
            kernels.linear(**{"x": x, "w": w, **given})
    call, twin = layer("int4_g32", False, 2, 2, 64, 128, 1)
    for given, cause in (
        ({"w2": twin["w2"]}, "both be packed, or neither"),
        ({"w2": weights("mxfp4", False, 2, 128, 64)[0]}, "packed as int4_g32, but w2 as mxfp4"),
        ({"w1": call["w2"]}, r"w1 must be \[2, 128, 128\]"),
        ({"w1_scale": one}, "w1_scale goes with fp8 weights"),
    ):  # fmt: skip
        with pytest.raises(BadInput, match=cause):
            kernels.fused_moe(**call | given)


def test_shapes_that_no_call_can_have_are_refused():
    experts = {"m": 1, "experts": 2, "top_k": 1, "dtype": "bf16", "k": 256}
    for kernel, fields, cause in (
        ("linear", {"m": 1, "n": 1, "k": 96, "dtype": "fp16", "quant": "int4_g64"}, "of 64"),
        ("linear", {"m": 1, "n": 1, "k": 64, "dtype": "fp8", "quant": "mxfp4"}, "bf16 or fp16"),
        ("moe", {**experts, "n": 48, "quant": "mxfp4"}, "n must be a multiple of 32"),
        ("vllm-moe", {**experts, "n": 64, "quant": "mxfp4"}, "does not tune vLLM's kernel"),
    ):  # fmt: skip
        with pytest.raises(BadInput, match=cause):
            registry.find(kernel).shape(fields)


@pytest.mark.parametrize("quant", PACKED)
@pytest.mark.parametrize("k", [128, 256])
def test_example_is_the_call_that_tuning_makes(quant, k):
    for kernel, own in (("linear", {}), ("moe", {"experts": 2, "top_k": 1})):
        tunable = registry.find(kernel)
        shape = tunable.shape({"m": 4, "n": 128, "k": k, "dtype": "fp16", "quant": quant, **own})
        has_zeros = set()
        for each in tunable.shapes_to_audit(shape):
            example, inputs = tunable.example(each, local_target()), tunable.inputs(each, DEVICE)
            assert tunable.bucket(tunable.shape_of(example)) == shape
            for name in inputs.keys() & {"w", "w1", "w2"}:
                assert operand_of(inputs[name].data) == example.operands[name]
                assert inputs[name].packing == example.options[f"{name}_packing"]
                has_zeros.add("zeros" in inputs[name].packing)
            assert 0.1 < tunable.reference(inputs).std() < 3
        assert has_zeros == {False, "int4" in quant}


def test_reference_is_the_definition():
    given = checkpoint("nvfp4", False, 9, 48) | {"global_scale": 0.25}
    x = torch.randn(3, 48, device=DEVICE).half()
    actual = registry.find("linear").reference({"x": x, "w": kernels.pack_weights(**given)})
    assert relative_error(actual, x.double() @ dequantized(**given).T) < 1e-6
