"""Tunes on the GPUs of a Ray cluster: one actor on each, and a driver that owns the database."""
