"""Triton code that the families share: quantizing activations, and widening packed weights."""
