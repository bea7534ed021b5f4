"""Importing this has the daemon tune every `@triton.autotune` kernel in the process.

It also offers transformers the implementation "tuner". Neither library is imported by it, and
either may have been imported already.
"""

from tuner.integrations.startup import hook

hook.install()
