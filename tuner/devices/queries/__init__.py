"""Calls into vendor libraries. Each `query()` runs in a child process and returns plain JSON."""
