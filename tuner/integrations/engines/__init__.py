"""What every serving engine's integration shares. docs/extending.md says how to add one.

engine      the declaration: its variable, its patches, and the snapshot that its ranks share
lifecycle   keeps the daemon off the GPU while a worker starts, and announces the server
winners     tuned configs for the engine's own kernels
served      how a layer tells the calls that it will make
workload    all the calls of a loaded model, and what they cost
preparation tunes and compiles those while the server starts
incumbent   whether tuner's kernel replaces the engine's
racing      races the two where a layer can run on either
fallback    returns a layer to the engine's kernel
"""
