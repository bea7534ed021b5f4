"""Finds out, before a server starts, whether kernels will launch and what is in their way."""
