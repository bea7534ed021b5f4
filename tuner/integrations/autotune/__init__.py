"""`@triton.autotune` kernels, tuned by the daemon.

    in the application   dispatch -> binding -> recorder -> recordings (files under the home)
    in the daemon        tunable, which imports neither torch nor Triton
    in its workers       offline (compiles), replay (launches), checker and compare (what is right)

`describe` turns a kernel and its arguments into JSON, and `rebuild` turns that back.
"""
