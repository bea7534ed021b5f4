"""Importing this has the daemon tune every `@triton.autotune` kernel in the process.

It also turns on the registered engines, and offers transformers the implementation "tuner". None
of these libraries is imported by it, and any may have been imported already.
"""

from tuner.integrations.startup import hook

hook.install()
