"""Turns misses into winners. It holds no GPU context: workers are started by module name."""
