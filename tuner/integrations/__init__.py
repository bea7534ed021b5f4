"""Puts tuner under other people's code: Triton's autotuner, serving engines, and transformers."""
