#!/bin/sh
# Runs its arguments where Ray cannot reach anything: in a new network namespace with only loopback up.
# They also get a process namespace of their own, so all that they started, and nothing else, ends with them.
set -eu
PATH=$PATH:/usr/sbin:/sbin

fail() {
    echo "$*" >&2
    exit 2
}

[ $# -gt 0 ] || fail "usage: $0 COMMAND [ARGUMENT...]"
command -v unshare >/dev/null || fail "This needs Linux, with unshare from util-linux."

missing=
command -v ip >/dev/null || missing=iproute2
command -v initdb >/dev/null || ls /usr/lib/postgresql/*/bin/initdb >/dev/null 2>&1 || missing="$missing postgresql"
if [ -n "$missing" ]; then
    as_root=
    [ "$(id -u)" = 0 ] || as_root="sudo -n"
    { $as_root apt-get update -qq && $as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $missing; } >&2 ||
        fail "Install these first: sudo apt-get install $missing"
fi

namespaces="--net --pid --fork --kill-child --mount-proc"
drop=
if [ "$(id -u)" != 0 ]; then
    namespaces="--map-current-user --keep-caps $namespaces"
    drop="setpriv --inh-caps=-all --ambient-caps=-all" # they are needed only to bring loopback up
fi
unshare $namespaces true || fail "Cannot make namespaces here. Run this as root, or in a privileged container."

REYN_TEST_OUTER_NETWORK=$(readlink /proc/self/ns/net)
export REYN_TEST_OUTER_NETWORK RAY_USAGE_STATS_ENABLED=0
# The shell stays as process 1, to reap orphans.
exec unshare $namespaces sh -c 'ip link set lo up && "$@"; exit $?' sh $drop "$@"
