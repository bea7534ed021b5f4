"""fp8 (e4m3) weights and activations, for every kernel that multiplies them."""
