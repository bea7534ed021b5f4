"""`tuner bench`: tuner's kernels beside their peers. Only the worker's modules import torch."""
