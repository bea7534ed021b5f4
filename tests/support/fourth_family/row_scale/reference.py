from tuner.kernels.runtime.tensors import random_tensor


def reference(x, weight, shift=0.0):
    return x.float() * weight.float() + shift


def inputs(shape, device):
    sizes = {"x": (shape["m"], shape["n"]), "weight": (shape["n"],)}
    return {
        name: random_tensor(shape["dtype"], *size, device=device) for name, size in sizes.items()
    }
