"""`tuner bench --model`: the installed vLLM with and without tuner, side by side."""
