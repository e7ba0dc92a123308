#!/bin/bash
# Boots a fresh Debian 12 with no network, and runs scenario.py in it under a real systemd.
#
#   sudo tests/systemd/run.sh [--full] [CACHE]
#
# Needs Debian's mmdebstrap and systemd-container, pip, and the clone's history. --full adds the slow steps.
# CACHE is a folder that keeps the downloads for the next run.
set -euo pipefail

release=de8922c # the one that is upgraded from
mode=
[ "${1-}" != --full ] || { mode=$1 && shift; }

here=$(cd "$(dirname "$0")" && pwd)
clone=$(cd "$here/../.." && pwd)
[ "$(id -u)" = 0 ] || { echo "This needs root." >&2 && exit 2; }
for program in mmdebstrap systemd-nspawn; do
    command -v $program >/dev/null || { echo "Install mmdebstrap and systemd-container." >&2 && exit 2; }
done

work=$(mktemp -d /var/tmp/tfstream-systemd-XXXXXX)
cache=$(realpath -m "${1:-$work}")
machine=$work/machine
cgroup=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET)/$(basename "$work")
clean_up() {
    wait
    while grep -qs 'populated 1' "$cgroup/cgroup.events"; do sleep 0.1; done
    [ ! -d "$cgroup" ] || find "$cgroup" -depth -type d -delete
    rm -rf --one-file-system "$work"
}
trap clean_up EXIT

# Every mount and process that these start ends with them.
apart=(unshare --mount --pid --fork --kill-child --mount-proc)

parts=(pyproject.toml README.md LICENSE tfstream systemd deploy)
mkdir -p "$cache" "$work/source" "$work/release"
tar -C "$clone" --exclude __pycache__ -c "${parts[@]}" | tar -C "$work/source" -x
git -C "$clone" -c safe.directory="$clone" archive $release "${parts[@]}" | tar -C "$work/release" -x
# The release needs no package that today's source does not.
"${PYTHON:-python3}" -m pip download --quiet --disable-pip-version-check --dest "$cache/wheels" --python-version 3.11 \
    --only-binary :all: "$work/source[s3]" hatchling &
downloading=$!
if [ ! -d "$cache/base" ]; then
    "${apart[@]}" mmdebstrap --quiet --variant=apt --skip=cleanup/apt --dpkgopt='path-exclude=/usr/share/locale/*' \
        --include=systemd,dbus,python3,python3-venv,rsync bookworm "$work/new"
    mv "$work/new" "$cache/base"
fi
wait $downloading
echo "Installed Debian 12 in $SECONDS s"
if [ "$cache" = "$work" ]; then mv "$cache/base" "$machine"; else cp -a "$cache/base" "$machine"; fi
mv "$work/source" "$work/release" "$machine"
cp -r "$cache/wheels" "$here/scenario.py" "$here/counter.py" "$clone/docs/operations.md" "$machine"
cat >"$machine/etc/systemd/system/scenario.service" <<END
[Unit]
After=multi-user.target
Wants=multi-user.target
SuccessAction=poweroff
FailureAction=poweroff

[Service]
Environment=PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels PIP_COMPILE=false
ExecStart=/usr/bin/python3 -u /scenario.py $mode
StandardOutput=append:/scenario.log
RuntimeMaxSec=900
END

# The machine sees only a cgroup of its own, and an empty /run.
mkdir "$cgroup"
touch "$machine/scenario.log"
(
    echo 0 >"$cgroup/cgroup.procs"
    exec "${apart[@]}" --cgroup sh -ec 'mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /run; "$@"' sh \
        timeout --kill-after 30 1000 systemd-nspawn --quiet --directory "$machine" --boot --private-network --register=no \
        --keep-unit --link-journal=no --resolv-conf=off --console=pipe -- systemd.unit=scenario.service
) </dev/null >"$work/boot.log" 2>&1 &
booted=$!
trap 'kill -KILL $booted; wait; exit 130' INT TERM
tail --lines +1 --follow --pid $booted "$machine/scenario.log" &
wait
[ -e "$machine/passed" ] || { tail "$work/boot.log" && echo "FAILED" && exit 1; }
echo "PASSED in $SECONDS s"
