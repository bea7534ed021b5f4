"""A fourth kernel family: this folder, and the entry point beside it."""
