#!/bin/sh
# Installs or upgrades tfstream as a systemd service, from the clone that holds this script.
# It never changes streams, and never replaces keys. Its one change to existing settings is in add_admin.
set -eu
umask 022

SOURCE=$(cd "$(dirname "$0")/.." && pwd)
PROGRAMS=/opt/tfstream
SETTINGS=/etc/tfstream
UNITS=/etc/systemd/system
COMMAND=/usr/local/bin/tfstream
PYTHON=${PYTHON:-/usr/bin/python3}

usage() {
    echo "Usage: sudo deploy/install.sh [--extras s3,images]   install or upgrade; at first the extras are s3"
    echo "       sudo deploy/install.sh --uninstall            keeps streams, settings and keys"
}

fail() {
    echo "install.sh: $*" >&2
    exit 1
}

need_python() {
    if ! "$PYTHON" -c 'import ensurepip' 2>/dev/null; then
        command -v apt-get >/dev/null || fail "$PYTHON or its venv module is missing. Install it, or set PYTHON"
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends python3 python3-venv
    fi
    "$PYTHON" -c 'import sys; sys.exit(sys.version_info < (3, 10))' || fail "$PYTHON is older than 3.10. Set PYTHON"
    case $(readlink -f "$(command -v "$PYTHON")") in
    /home/* | /root/*) fail "$PYTHON is in a home folder, which the service cannot see. Set PYTHON" ;;
    esac
}

# Each release has a folder of its own, so the daemon that is running keeps the files that it started with.
build_release() {
    release=$(mktemp -d "$PROGRAMS/release-XXXXXX")
    trap '[ "$(readlink "$PROGRAMS/current")" = "$release" ] || rm -rf "$release"' EXIT
    chmod 755 "$release"
    "$PYTHON" -m venv "$release"
    "$release/bin/python" -m pip install --quiet --disable-pip-version-check "$SOURCE${extras:+[$extras]}"
    echo "$extras" >"$release/extras"
    cp -r "$SOURCE/systemd" "$release/systemd"
}

first_settings() {
    install -D -m 644 "$release/systemd/tfstream.sysusers" /etc/sysusers.d/tfstream.conf
    systemd-sysusers /etc/sysusers.d/tfstream.conf
    mkdir -p "$SETTINGS/forward"
    [ -e "$SETTINGS/daemon.key" ] || "$release/bin/tfstream" keygen "$SETTINGS/daemon" >/dev/null
    [ -e "$SETTINGS/environment" ] || install -m 600 /dev/null "$SETTINGS/environment"
    [ ! -e "$SETTINGS/tfstream.yaml" ] || return 0
    for client in producer reader admin; do
        [ -e "$SETTINGS/$client.key" ] ||
            "$release/bin/tfstream" keygen "$SETTINGS/$client" --daemon "$SETTINGS/daemon.pub" >/dev/null
    done
    chgrp tfstream "$SETTINGS/reader.key"
    chmod 640 "$SETTINGS/reader.key"
    install -m 644 "$SOURCE/deploy/tfstream.yaml" "$SETTINGS/tfstream.yaml"
}

# Settings from a release without `rm` and `trim` have no client that may use them. This adds one, once, and says so.
# It comes after the restart, as the earlier release would refuse the line.
add_admin() {
    [ ! -e "$SETTINGS/admin.key" ] && [ ! -e "$SETTINGS/admin.pub" ] || return 0
    "$COMMAND" keygen "$SETTINGS/admin" --daemon "$SETTINGS/daemon.pub" >/dev/null || return 0
    line=$(grep '^ *admin:' "$SOURCE/deploy/tfstream.yaml")
    file=$SETTINGS/tfstream.yaml
    cp -p "$file" "$file.new"
    sed -i "/^  clients: *\(#.*\)\?\$/a\\$line" "$file.new"
    if [ ! -L "$file" ] && ! cmp -s "$file" "$file.new" && "$COMMAND" serve --check --config "$file.new" >/dev/null 2>&1; then
        cp -p "$file" "$file.before-admin"
        mv "$file.new" "$file"
        systemctl reload tfstream.service
        echo "Added this line to auth.clients in $file. The file as it was is $file.before-admin."
    else
        rm "$file.new"
        echo "To use $SETTINGS/admin.key, add this line to auth.clients in $file, and reload."
    fi
    echo "$line"
}

switch_to() {
    ln -sfn "$1" "$PROGRAMS/next"
    mv -T "$PROGRAMS/next" "$PROGRAMS/current"
    ln -sfn "$PROGRAMS/current/bin/tfstream" "$COMMAND"
    install -m 644 "$1"/systemd/*.service "$UNITS"
    systemctl daemon-reload
}

install_or_upgrade() {
    need_python
    mkdir -p "$PROGRAMS"
    exec 9<"$PROGRAMS"
    flock -n 9 || fail "another install is running"
    previous=$(readlink "$PROGRAMS/current" || true)
    extras=${extras-$(cat "$PROGRAMS/current/extras" 2>/dev/null || echo s3)}
    build_release
    first_settings
    "$release/bin/tfstream" serve --check --config "$SETTINGS/tfstream.yaml" >/dev/null ||
        fail "this version refuses the settings, so it was not installed"

    switch_to "$release"
    [ -n "$previous" ] || systemctl enable --quiet tfstream.service
    if ! systemctl restart tfstream.service; then
        journalctl --unit tfstream.service --lines 10 --no-pager >&2
        [ -n "$previous" ] || fail "the daemon did not start. Cure the above, then: systemctl restart tfstream"
        switch_to "$previous"
        systemctl restart tfstream.service
        fail "this version did not start, so the previous one is back"
    fi
    systemctl try-restart 'tfstream-forward@*.service'
    for old in "$PROGRAMS"/release-*; do
        [ "$old" = "$release" ] || [ "$old" = "$previous" ] || rm -rf "$old"
    done
    add_admin

    echo "$("$COMMAND" --version) is running. Its settings are in $SETTINGS/tfstream.yaml."
    [ -n "$previous" ] || cat <<END
  Let a user read:     usermod -aG tfstream USER, and TFSTREAM_KEYS=$SETTINGS/reader.key
  Let a user produce:  give them a copy of $SETTINGS/producer.key, and name it in TFSTREAM_KEYS
  Delete samples:      sudo tfstream trim tcp://127.0.0.1:7450 STREAM --before OFFSET --keys $SETTINGS/admin.key
  See how it is:       systemctl status tfstream
END
}

uninstall() {
    systemctl stop 'tfstream-forward@*.service'
    [ ! -e "$UNITS/tfstream.service" ] || systemctl disable --quiet --now tfstream.service
    rm -f "$UNITS/tfstream.service" "$UNITS/tfstream-forward@.service" "$UNITS"/*.wants/tfstream-forward@*.service
    rm -f /etc/sysusers.d/tfstream.conf
    [ "$(readlink "$COMMAND")" != "$PROGRAMS/current/bin/tfstream" ] || rm "$COMMAND"
    rm -rf "$PROGRAMS"
    systemctl daemon-reload
    echo "tfstream is uninstalled. Its streams, $SETTINGS and the user tfstream are still there."
}

action=install_or_upgrade
unset extras
case "$#:${1-}" in
0:) ;;
1:--uninstall) action=uninstall ;;
2:--extras) extras=$2 ;;
1:-h | 1:--help) usage && exit ;;
*) usage >&2 && exit 2 ;;
esac
[ "$(id -u)" = 0 ] || fail "this needs root. Run it with sudo"
[ -d /run/systemd/system ] || fail "systemd is not running here. Without it, use: pip install . && tfstream serve"
if [ "$action" = uninstall ]; then uninstall; else install_or_upgrade; fi
