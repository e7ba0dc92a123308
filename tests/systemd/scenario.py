"""An operator's whole story, with one producer at work throughout. run.sh runs this as root in a throwaway machine."""

import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path

CONFIG = Path("/etc/tfstream/tfstream.yaml")
ROOT = Path("/var/lib/tfstream")
COUNTER = "/opt/tfstream/current/bin/python /counter.py"
INSTALL = "/source/deploy/install.sh"
ARCHIVE = "file:///var/cache/tfstream/archive"
FULL = "--full" in sys.argv
BEGAN = time.monotonic()


def run(command, *, fails=False):
    result = subprocess.run(command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert bool(result.returncode) == fails, f"{command} exited {result.returncode}:\n{result.stdout}"
    return result.stdout.strip()


def show(name, unit="tfstream"):
    return run(f"systemctl show --value --property {name} {unit}")


def journal():
    return run("journalctl --unit tfstream --output cat")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)


def acknowledged():
    return int(["0", *Path("/acknowledged").read_text().split("\n")][-2])


def goes_on(step):
    before = acknowledged()
    wait_until(lambda: acknowledged() > before + 200)
    passed(f"{step} ({acknowledged()} acknowledged)")


def passed(step):
    print(f"{time.monotonic() - BEGAN:4.0f} s  ok: {step}")


def stored(source, user="trainer", keys="/etc/tfstream/reader.key"):
    return int(run(f"runuser -u {user} -- env TFSTREAM_KEYS={keys} {COUNTER} count {source}").split()[-1])


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text, f"{old} is not in {path}"
    Path(path).write_text(text.replace(old, new, 1))


def from_the_manual(words):
    """The manual's block of commands that holds these words."""
    (block,) = (
        text for text in re.findall(r"(?s)```sh\n(.*?)```", Path("/operations.md").read_text()) if words in text
    )
    return f"set -e\n{block}"


def install_the_release():
    # A bare Debian has no venv. Its packages stay in apt's cache, which is all that this machine can reach.
    if FULL:
        run("dpkg --purge python3-venv python3.11-venv")
    run("/release/deploy/install.sh")
    run("install -d -o tfstream -g tfstream /var/cache/tfstream/archive")
    edit(CONFIG, "retention:", f"archive: {{url: '{ARCHIVE}'}}  # the operator's own line\nretention:")
    run("systemctl restart tfstream")
    passed("installed the release")


def install_afresh():
    run(f"rm -rf {ROOT} /etc/tfstream /etc/systemd/system/tfstream.service.d && {INSTALL}")
    assert (show("ActiveState"), show("UnitFileState")) == ("active", "enabled")
    score = float(re.search(r"tfstream.service: ([\d.]+)", run("systemd-analyze security tfstream"))[1])
    assert score <= 1.5
    run("systemd-analyze verify tfstream.service tfstream-forward@counter.service")
    run(f"TFSTREAM_KEYS=/etc/tfstream/producer.key {COUNTER} fill runs")
    run("tfstream rm tcp://127.0.0.1:7450 runs --yes --keys /etc/tfstream/admin.key")
    passed(f"installed afresh, with an exposure of {score}")


def access():
    run("useradd -G tfstream trainer && useradd stranger")
    least = acknowledged()
    assert stored(ROOT) >= least and stored("tcp://127.0.0.1:7451") >= least
    for user, command in [
        ("trainer", f"touch {ROOT}/counter/file"),
        ("trainer", "cat /etc/tfstream/daemon.key"),
        ("trainer", "cat /etc/tfstream/producer.key"),
        ("trainer", "cat /etc/tfstream/admin.key"),
        ("stranger", f"ls {ROOT}"),
        ("stranger", "cat /etc/tfstream/reader.key"),
    ]:
        assert "Permission denied" in run(f"runuser -u {user} -- {command}", fails=True)
    assert "TFSTREAM_KEYS" in run(f"runuser -u stranger -- {COUNTER} count tcp://127.0.0.1:7451", fails=True)
    wait_until(lambda: "1 producer" in show("StatusText"))
    goes_on(f"the group reads and a stranger does not; status: {show('StatusText')}")


def reload():
    process = show("MainPID")
    edit(CONFIG, "retention:", "shard: {max_bytes: 64KiB}\nipc_mode: 600\nretention:")
    run("systemctl reload tfstream")
    wait_until(lambda: len(list(ROOT.glob("counter/*.tfrecord"))) > 2)
    wait_until(lambda: re.search("restart.*ipc_mode", journal()))
    edit(CONFIG, "shard:", "shrad:")
    run("systemctl reload tfstream", fails=True)
    wait_until(lambda: re.search("kept the old settings.*Did you mean shard", journal()))
    edit(CONFIG, "shrad:", "shard:")
    CONFIG.chmod(0o600)  # root could read it, but the daemon cannot
    run("systemctl reload tfstream", fails=True)
    CONFIG.chmod(0o644)
    run("systemctl reload tfstream")
    assert show("MainPID") == process
    goes_on("reloaded a good file, and refused a bad one")


def revived(signal):
    process = show("MainPID")
    run(f"kill -{signal} {process}")
    wait_until(lambda: show("MainPID") not in (process, "0") and show("ActiveState") == "active")
    goes_on(f"restarted by systemd after SIG{signal}")


@contextlib.contextmanager
def watchdog_is_fed():
    fed = show("WatchdogTimestampMonotonic")
    process = show("MainPID")
    yield
    wait_until(lambda: show("WatchdogTimestampMonotonic") != fed)
    assert show("MainPID") == process


def hang():
    override = Path("/etc/systemd/system/tfstream.service.d/watchdog.conf")
    override.parent.mkdir()
    override.write_text("[Service]\nWatchdogSec=10\n")
    run("systemctl daemon-reload && systemctl restart tfstream")
    with watchdog_is_fed():
        override.unlink()
        run("systemctl daemon-reload")
    revived("STOP")
    assert "Watchdog timeout" in journal()


def upgrade():
    keys = run("sha256sum /etc/tfstream/*.key")
    settings = CONFIG.read_text()
    said = run(INSTALL)
    assert str(Path("/opt/tfstream/current").resolve()) in Path(f"/proc/{show('MainPID')}/cmdline").read_text()
    assert set(keys.splitlines()) < set(run("sha256sum /etc/tfstream/*.key").splitlines())
    (added,) = (line for line in CONFIG.read_text().splitlines(keepends=True) if line not in settings)
    assert "admin.pub" in added and added in said
    assert CONFIG.read_text().replace(added, "") == settings == Path(f"{CONFIG}.before-admin").read_text()
    goes_on("upgraded, and was told of the one new line in the settings")


def failed_upgrade():
    settings = run("sha256sum /etc/tfstream/*.*")
    release = Path("/opt/tfstream/current").resolve()
    run("cp -r /source /broken && echo 'raise SystemExit(1)' >/broken/tfstream/daemon/server.py")
    assert "the previous one is back" in run("/broken/deploy/install.sh", fails=True)
    assert Path("/opt/tfstream/current").resolve() == release
    assert run("sha256sum /etc/tfstream/*.*") == settings
    goes_on("rolled back an upgrade that did not start")


def manage():
    """The manual's commands, on a stream of their own."""
    run(f"TFSTREAM_KEYS=/etc/tfstream/producer.key {COUNTER} fill runs")
    for key in ("producer", "reader"):
        assert "may not" in run(
            f"tfstream rm tcp://127.0.0.1:7450 runs --yes --keys /etc/tfstream/{key}.key", fails=True
        )
    old, new = json.loads(run(f"tfstream ls {ROOT} --producers --json --keys /etc/tfstream/admin.key"))
    assert old["name"].startswith("unnamed-") and (new["name"], new["key"]) == ("filler", "producer")
    run(re.sub(r"(?m)^tfstream (trim|rm) ", r"\g<0>--yes ", from_the_manual("tfstream trim").replace("7d", "100")))
    assert not (ROOT / "runs").exists()
    passed("listed the producers, and sealed, trimmed and removed a stream with the admin's key alone")


def forward():
    central = "--ingest tcp://127.0.0.1:8450 --reader tcp://127.0.0.1:8451 --metrics off --root /central"
    run(f"grep -v ^archive: {CONFIG} >/etc/tfstream/central.yaml")
    run(
        f"systemd-run --unit central --service-type notify tfstream serve --config /etc/tfstream/central.yaml {central}"
    )
    steps = from_the_manual("TARGET=").replace("runs", "counter").replace("central:7450", "127.0.0.1:8450")
    run(steps.replace("edge.key", "/etc/tfstream/producer.key"))
    wait_until(lambda: list(Path("/central").glob("counter/*.tfrecord")))
    run("systemctl restart tfstream-forward@counter")
    wait_until(lambda: "central (lag" in run("tfstream ls --keys /etc/tfstream/reader.key"))
    goes_on("forwarding to a second daemon")


def backup():
    least = acknowledged()
    run(from_the_manual("mkdir -p /backup"))
    assert stored("/backup/tfstream") >= least
    goes_on("made a backup")


def stop(producer):
    Path("/stop").touch()
    assert producer.wait(120) == 0
    if FULL:
        wait_until(lambda: stored("tcp://127.0.0.1:8451") == acknowledged())
        run("systemctl stop tfstream-forward@counter central")
    run("systemctl stop tfstream")
    assert (show("Result"), show("ExecMainStatus")) == ("success", "0")
    assert not list(ROOT.glob("counter/*.open")) or not next(ROOT.glob("counter/*.open")).stat().st_size
    assert stored(ROOT) == stored(ARCHIVE, "root") == acknowledged()
    run(f"tfstream verify {ROOT}")
    passed(f"stopped; the root and the archive hold all {acknowledged()} acknowledged samples, once and in order")


def restore_from_the_archive():
    run(f"find {ROOT} -mindepth 1 -delete")
    run(from_the_manual("tfstream restore").replace("s3://bucket/prefix", ARCHIVE))
    assert stored(ROOT) == acknowledged()
    run(f"TFSTREAM_KEYS=/etc/tfstream/producer.key {COUNTER} fill counter")
    passed("restored the root from the archive, and wrote to it")


def restore_the_backup():
    edit(CONFIG, "archive:", "# archive:")  # which has newer shards
    run(from_the_manual("--chown"))
    assert stored("tcp://127.0.0.1:7451") == stored("/backup/tfstream") < acknowledged()
    passed("restored the backup")


def another_disk_and_ipc():
    run(f"systemctl stop tfstream && cp -a {ROOT} /srv/streams")
    drop_in = "[Unit]\nRequiresMountsFor=/srv/streams\n[Service]\nReadWritePaths=/srv/streams\n"
    Path("/etc/systemd/system/tfstream.service.d/root.conf").write_text(drop_in)
    edit(CONFIG, f"root: {ROOT}", "root: /srv/streams")
    edit(CONFIG, "tcp://127.0.0.1:7451", "ipc:///run/tfstream/reader")
    edit(CONFIG, "ipc_mode: 600", "")
    run("systemctl daemon-reload && systemctl start tfstream")
    assert stored("ipc:///run/tfstream/reader") == stored(ROOT)
    assert "counter" not in show("StatusText"), "the stream cannot be written"
    passed("moved the root, and read over ipc")


def uninstall():
    run("systemctl stop tfstream")
    fingerprint = f"find {ROOT} /etc/tfstream -type f | sort | xargs sha256sum"
    before = run(fingerprint)
    run(f"{INSTALL} --uninstall && {INSTALL} --uninstall")
    assert run(fingerprint) == before
    places = "/opt /usr/local/bin /etc/systemd/system/*.wants /etc/systemd/system/*.service"
    assert run(f"find {places} -name 'tfstream*'") == ""
    passed("uninstalled, and streams, settings and keys are untouched")


def main():
    install_the_release()
    with open("/acknowledged", "w") as counts:
        # By its real path, as an upgrade moves the link. So it stays a client of the release.
        python = Path("/opt/tfstream/current").resolve() / "bin/python"
        keys = {"TFSTREAM_KEYS": "/etc/tfstream/producer.key"}
        producer = subprocess.Popen([python, "/counter.py", "produce"], stdout=counts, env=keys)
    goes_on("producing")
    if FULL:
        failed_upgrade()
    upgrade()
    with watchdog_is_fed():
        access()
        reload()
        manage()
    revived("KILL")
    if FULL:
        hang()
        forward()
        backup()
    stop(producer)
    restore_from_the_archive()
    if FULL:
        restore_the_backup()
        another_disk_and_ipc()
    uninstall()
    install_afresh()
    Path("/passed").touch()


if __name__ == "__main__":
    if not Path("/run/systemd/container").exists():
        sys.exit("This changes the machine that it runs on. Use run.sh.")
    try:
        main()
    except BaseException:
        print(run("journalctl --unit 'tfstream*' --unit central --lines 40"))
        raise
