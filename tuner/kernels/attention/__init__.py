"""Attention over packed or paged keys, forward only."""
