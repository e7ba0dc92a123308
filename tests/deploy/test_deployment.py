"""What can be checked of the units, the installer and the container without running them. See also tests/systemd."""

import functools
import os
import re
import shlex
import subprocess
import sys

import pytest
import yaml
from click.testing import CliRunner

import tfstream
from tests.isolated import run_isolated
from tests.programs import need, output
from tests.support import REPOSITORY, Daemon, wait_until
from tfstream.cli import main
from tfstream.daemon.config.loading import load

DEPLOY = REPOSITORY / "deploy"


@pytest.mark.parametrize("name", ["tfstream.service", "tfstream-forward@.service"])
def test_systemd_accepts_the_unit_and_rates_it_1_5_or_better(name, tmp_path):
    need("systemd", "systemd-analyze")
    text = (REPOSITORY / "systemd" / name).read_text()
    (tmp_path / name).write_text(text.replace("/usr/local/bin/tfstream", sys.executable))
    output("systemd-analyze", "verify", "--recursive-errors=no", tmp_path / name)
    output("systemd-analyze", "security", "--offline=true", "--threshold=15", tmp_path / name)


@functools.cache
def system_calls(name):
    """A call, or the calls of one of systemd's groups."""
    if not name.startswith("@"):
        return {name}
    lines = output("systemd-analyze", "syscall-filter", name).splitlines()[1:]
    return set().union(*(system_calls(word) for line in lines for word in line.partition("#")[0].split()))


def test_the_units_allow_every_system_call_that_the_daemon_makes(serve, tmp_path):
    need("systemd", "systemd-analyze")
    need("strace", "strace")
    trace, archive = tmp_path / "trace", tmp_path / "archive"
    archive.mkdir()
    daemon = serve(
        prefix=["strace", "--daemonize", "--follow-forks", "--summary-only", "--summary-columns=name", "-o", trace],
        env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
        archive={"url": archive.as_uri()},
    )
    with tfstream.Producer(daemon.ingest, "s") as producer:
        producer.send({"x": 1})
    assert len(tfstream.open(daemon.reader, "s").read()["x"]) == 1
    daemon.get("/metrics")
    daemon.stop()
    wait_until(lambda: "total" in trace.read_text())
    made = set(re.findall(r"(?m)^\w+", trace.read_text())) - {"syscall", "total"}
    assert "fdatasync" in made
    for unit in (REPOSITORY / "systemd").glob("*.service"):
        allowed = set()
        for denied, names in re.findall(r"(?m)^SystemCallFilter=(~?)(.+)", unit.read_text()):
            calls = set().union(*map(system_calls, names.split()))
            allowed = allowed - calls if denied else allowed | calls
        assert made - allowed <= {"mbind"}, unit.name  # numpy's OpenBLAS tries that one, and does without


def test_the_scripts_pass_shellcheck():
    need("shellcheck", "shellcheck")
    output("shellcheck", DEPLOY / "install.sh", DEPLOY / "reload.sh", REPOSITORY / "tests/systemd/run.sh")


def test_the_installed_settings_let_only_one_key_write_and_only_another_delete(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for arguments in (
        "daemon",
        "producer --daemon daemon.pub",
        "reader --daemon daemon.pub",
        "admin --daemon daemon.pub",
    ):
        CliRunner().invoke(main, ["keygen", *arguments.split()])
    (tmp_path / "tfstream.yaml").write_text((DEPLOY / "tfstream.yaml").read_text())
    clients = load(tmp_path / "tfstream.yaml", {}, {}).auth.clients
    assert {name: (c.write, c.read, c.admin) for name, c in clients.items()} == {
        "producer": (("*",), (), ()),
        "reader": ((), ("*",), ()),
        "admin": ((), ("*",), ("*",)),
    }


def test_compose_accepts_its_file():
    need("docker-compose", "docker-compose")
    assert "deploy/Containerfile" in output("docker-compose", "--file", DEPLOY / "compose.yaml", "config")


def test_the_container_copies_what_exists_and_its_steps_give_valid_settings(tmp_path):
    compose, recipe = (DEPLOY / "compose.yaml").read_text(), (DEPLOY / "Containerfile").read_text()
    included = re.findall(r"(?m)^!(.+)", (DEPLOY / "Containerfile.dockerignore").read_text())
    sources = " ".join(re.findall(r"(?m)^COPY (?!--from)(.+) \S+$", recipe)).split()
    assert "pyproject.toml" in sources
    assert all((REPOSITORY / source).exists() and source.startswith(tuple(included)) for source in sources)

    for step in re.findall(r"run --rm tfstream (.+)", compose):
        assert CliRunner().invoke(main, shlex.split(step.replace("/keys", str(tmp_path)))).exit_code == 0
    path = tmp_path / "tfstream.yaml"
    path.write_text((DEPLOY / "container/tfstream.yaml").read_text().replace("/keys", str(tmp_path)))
    settings, service = load(path, {}, {}), yaml.safe_load(compose)["services"]["tfstream"]
    listening = {settings.ingest[-4:], settings.reader[-4:], str(settings.metrics[1])}
    assert listening == {port[-4:] for port in service["ports"]}
    assert f"data:{settings.root}" in service["volumes"]


def reload_in_a_container(folder):
    """The daemon is the first process of a table of its own, as in a container, and `nsenter` stands for `exec`."""
    compose, recipe = (DEPLOY / "compose.yaml").read_text(), (DEPLOY / "Containerfile").read_text()
    (name,) = re.findall(r"After a change.*: docker compose exec tfstream (\S+)", compose)
    (script,) = re.findall(rf"COPY (\S+) /usr/local/bin/{name}\n", recipe)
    assert re.search(r"RUNTIME_DIRECTORY=(\S+)", recipe)[1] in yaml.safe_load(compose)["services"]["tfstream"]["tmpfs"]
    os.environ["RUNTIME_DIRECTORY"] = str(folder)
    with Daemon(folder / "daemon", prefix=["unshare", "--pid", "--fork", "--mount-proc"]) as daemon:
        spaces = f"/proc/{daemon.process.pid}/ns"
        inside = ["nsenter", f"--pid={spaces}/pid_for_children", f"--mount={spaces}/mnt", REPOSITORY / script]
        assert subprocess.run(inside).returncode == 0 and "reloaded the settings" in daemon.log()
        daemon.config.write_text("retention: nonsense")
        refused = subprocess.run(inside, capture_output=True, text=True)
        assert refused.returncode and "keeps the old ones" in refused.stderr
        assert daemon.get("/readyz")[0] == 200


def test_the_container_reloads_from_inside_and_reports_the_verdict(tmp_path):
    run_isolated(reload_in_a_container, tmp_path)
