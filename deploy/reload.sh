#!/bin/sh
# Has the container's daemon read its settings again, and fails if it refuses them.
# A signal from `docker kill` would not do: Docker then takes the container for stopped, and never restarts it.
set -eu

fail() {
    echo "tfstream-reload: $*" >&2
    exit 1
}

tr '\0' ' ' </proc/1/cmdline | grep -q 'tfstream serve' ||
    fail "this is not the daemon's container. Run: docker compose exec tfstream tfstream-reload"
verdict=$RUNTIME_DIRECTORY/reload
rm -f "$verdict"
kill -HUP 1
until [ -s "$verdict" ]; do sleep 0.1; done
grep -qx ok "$verdict" || fail "the daemon refused its settings, and keeps the old ones. See: docker compose logs"
