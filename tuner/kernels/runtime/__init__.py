"""What the built-in kernels share: plans, and the code that compiles and launches them."""
