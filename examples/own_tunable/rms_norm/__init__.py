"""RMS normalization, tuned by tuner. docs/extending.md walks through it."""
