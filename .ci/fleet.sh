# Sourced by .ci/run. The tests start PostgreSQL on loopback themselves, since they restart it too.
# They start Ray only in a network namespace that has nothing but loopback.

if ! compgen -G '/usr/lib/postgresql/*/bin/initdb' >/dev/null || ! command -v ip >/dev/null; then
    as_root=$([ "$(id -u)" = 0 ] || echo sudo)
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get install -qq --no-install-recommends postgresql iproute2 >/dev/null
fi
pip_install 'psycopg[binary]>=3.1' 'ray[client]==2.60.*' pyyaml

TUNER_TEST_POSTGRES=$(printf '%s\n' /usr/lib/postgresql/*/bin/initdb | sort -V | tail -n 1 | xargs dirname)
export TUNER_TEST_POSTGRES TUNER_TEST_RAY=1
