"""Puts tuner under other people's code: Triton's autotuner, and transformers."""
