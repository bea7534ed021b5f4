"""On a daemon's PYTHONPATH, this gives its timing workers an emulated card."""

import sys

if "tuner.worker.timer" in " ".join(sys.orig_argv):
    from support.amdgcn import card

    from tuner import Target

    card.install_in_timing_worker(Target.parse(sys.orig_argv[-2]))
