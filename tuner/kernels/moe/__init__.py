"""The `moe` kernel: `kernels.fused_moe`."""
