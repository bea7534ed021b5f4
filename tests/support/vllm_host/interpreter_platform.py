"""Lets vLLM's CUDA wheel run its real engine, and its Triton kernels, on Triton's interpreter."""


def name():
    return "interpreter_device.InterpreterPlatform"
