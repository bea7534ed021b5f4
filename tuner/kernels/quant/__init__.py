"""Quantization schemes, and the quantizing of activations, for all kernel families."""
