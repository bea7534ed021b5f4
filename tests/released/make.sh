#!/bin/sh
# Writes the fixtures into the current, empty folder. PYTHON must import the release's tuner.
set -eu
export TUNER_HOME="$PWD/home" TRITON_CACHE_DIR="$PWD/cache" TRITON_INTERPRET=1 TUNER_SHIPPED=0
tuner() { "$PYTHON" -m tuner "$@"; }
mkdir home
echo "trials = 3" > home/settings.toml

# Winners and trials. The last winner is revoked, which bans it and queues its shape again.
tuner tune linear m=4 n=32 k=32 dtype=fp32
tuner tune moe m=2 experts=2 n=32 k=32 top_k=1 dtype=fp32
tuner tune attention seqs=1 q_len=1 kv_len=16 heads=2 kv_heads=1 head_dim=16 dtype=fp32
tuner tune linear m=4 n=48 k=64 dtype=fp32
tuner revoke linear m=4 n=48 k=64 dtype=fp32
tuner export export.json

# A server runs on a winner and misses a shape. A paused daemon takes the miss in, and keeps it.
cat > server.py <<'PYTHON'
import sys, tuner
from tuner import client
from tuner.client.servers import announce
from tuner.core import registry

linear, cpu = registry.find("linear"), tuner.Target.parse("cpu")
for n in map(int, sys.argv[1:]):
    site = client.current().site(linear, linear.shape(dict(m=4, n=n, k=32, dtype="fp32")), cpu)
    site.running = site.choice().config
site.report(3, client.Variant(None, "/nonexistent/triton-cache", None))
announce("released-server")
PYTHON
"$PYTHON" server.py 32 64
tuner daemon pause
tuner daemon start
until [ -n "$(find home -path 'home/pending/*.json')" ]; do sleep 1; done
tuner daemon stop
tuner daemon resume

# A miss that no daemon has seen.
"$PYTHON" -c 'import tuner; tuner.lookup("linear", m=4, n=80, k=32, dtype="fp32")'

tar czf home.tar.gz --owner=0 --group=0 --numeric-owner --exclude='*.token' -C home \
    tuner.db settings.toml snapshots spool pending servers
