import json
import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from tests.support import REPOSITORY, tfstream_command
from tfstream.cli import main
from tfstream.daemon.config.loading import ConfigError, load
from tfstream.store.policy import Policy
from tfstream.wire.keys import Keys, write_keys

EXAMPLE = (REPOSITORY / "config/tfstream.yaml").read_text()
KEY = "ab" * 32


@pytest.fixture
def path(tmp_path):
    for number, name in enumerate(["daemon", "simulator", "trainer"], 1):
        write_keys(Keys(bytes([number]) * 32), tmp_path / f"{name}.key", tmp_path / f"{name}.pub")
    return tmp_path / "tfstream.yaml"


@pytest.fixture
def read(path):
    def read(text, flags=None, **environ):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(path, flags or {}, environ)

    return read


def test_the_example_shows_the_defaults(read, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example, defaults = read(EXAMPLE), load(None, {}, {})
    assert example.document() | {"streams": {}} == defaults.document()
    assert defaults.root == tmp_path / "tfstream-data"
    assert (defaults.ingest, defaults.reader) == ("tcp://127.0.0.1:7450", "tcp://127.0.0.1:7451")
    assert (defaults.metrics, defaults.ipc_mode) == (("127.0.0.1", 7452), 0o660)
    assert example.policy("other") == Policy()
    assert example.policy("cartpole") == Policy(shard_bytes=64 << 20)


def test_the_example_works_with_its_comments_taken_in(read):
    settings = read(re.sub(r"(?m)^  # ", "  ", EXAMPLE))
    assert settings.archive.url == "s3://bucket/prefix"
    assert settings.auth.keys.secret == bytes([1]) * 32
    assert settings.auth.clients["simulator"].key == Keys(bytes([2]) * 32).public
    assert settings.auth.clients["simulator"].write == ("cartpole", "sim-*")


def test_the_manual_names_every_setting():
    manual = (REPOSITORY / "docs/configuration.md").read_text()
    for key, value in load(None, {}, {}).document().items():
        for name in [f"{key}.{inner}" for inner in value] if isinstance(value, dict) else [key]:
            assert f"`{name}" in manual


@pytest.mark.parametrize(
    "saved",
    [
        EXAMPLE.encode("utf-8-sig"),
        EXAMPLE.encode("utf-16"),
        EXAMPLE.replace("\n", "\r\n"),
        f"---\n{EXAMPLE}---\n",
        EXAMPLE.replace("level: info", "level: INFO").replace("127.0.0.1", "localhost"),
        json.dumps(yaml.safe_load(EXAMPLE)),
    ],
    ids=["bom", "utf-16", "crlf", "dashes", "spelling", "json"],
)
def test_a_file_as_people_save_it(read, saved):
    assert read(saved) == read(EXAMPLE)


@pytest.mark.parametrize("text", ["", "# none\n", "---\n", "shard:\nretention: ~\narchive: {}\nstreams:\nauth:\nlog:"])
def test_empty_files_and_sections(read, text, caplog):
    assert read(text).document() == load(None, {}, {}).document()
    assert ("holds no settings" in caplog.text) == ("shard" not in text)


def test_a_variable_may_be_named_after_its_flag(read):
    assert read("", TFSTREAM_SHARD_BYTES="1k").shard.max_bytes == 1024
    assert read("", TFSTREAM_SHARD_MAX_BYTES="2k", TFSTREAM_SHARD_BYTES="1k").shard.max_bytes == 2048


@pytest.mark.parametrize("name", ["2024", "on", "no", "null", "1e3", "007", "1.10", "2024-01-01"])
def test_names_stay_text(read, name):
    settings = read(f"streams:\n  {name}:\n    retention: {{wait_for: [{name}]}}")
    assert settings.policy(name).wait_for == (name,)


def test_a_stream_overrides_key_by_key(read):
    settings = read(
        """
        min_free: 1e9
        shard: {max_bytes: 1MB, max_age: 1h30m}
        retention: {max_bytes: 5GB, max_age: 7d, wait_for: trainer}
        streams:
          a: &a {shard: {max_bytes: 2MB}, retention: {max_age: none, wait_for: []}}
          b: {<<: *a, min_free: 0}
          c:
        """
    )
    assert settings.policy("a") == Policy(2_000_000, 5400, 5 * 10**9, None, (), 10**9)
    assert settings.policy("b") == Policy(2_000_000, 5400, 5 * 10**9, None, (), 0)
    assert settings.policy("c") == settings.policy("d") == Policy(10**6, 5400, 5 * 10**9, 604_800, ("trainer",), 10**9)


def test_flags_over_variables_over_the_file(read, caplog):
    text = "shard: {max_bytes: 1, max_age: 1}\nmin_free: 1\nmetrics: '[::1]:1'"
    variables = {"TFSTREAM_SHARD_MAX_BYTES": "2", "TFSTREAM_SHARD_MAX_AGE": "2", "TFSTREAM_METRICS": ""}
    settings = read(text, {"shard_bytes": "3", "root": None}, **variables, TFSTREAM_KEYS="k", TFSTREAM_ARCHIVE="5")
    assert settings.policy("s") == Policy(shard_bytes=3, shard_age=2, min_free=1)
    assert settings.metrics == ("::1", 1)
    assert caplog.messages == ["'TFSTREAM_ARCHIVE' is no setting, and is ignored. Did you mean TFSTREAM_ARCHIVE_URL?"]
    with pytest.raises(ConfigError, match=r"'TFSTREAM_MINFREE' is no setting. Did you mean TFSTREAM_MIN_FREE\?"):
        read(text, TFSTREAM_MINFREE="5")
    with pytest.raises(ConfigError, match=r"^TFSTREAM_MIN_FREE: min_free: 'lots' is not a size"):
        read(text, TFSTREAM_MIN_FREE="lots")
    with pytest.raises(ConfigError, match=r"^--shard-bytes: shard.max_bytes: must be more than 0"):
        read(text, {"shard_bytes": 0})


def test_where_relative_paths_start(read, tmp_path, monkeypatch):
    monkeypatch.chdir("/usr")
    monkeypatch.setenv("HOME", "/home/someone")
    assert read("root: data").root == tmp_path / "data"
    assert read("root: ~/data").root == Path("/home/someone/data")
    assert read("root: data", {"root": "other"}).root == read("", TFSTREAM_ROOT="other").root == Path("/usr/other")
    assert read("", {"ingest": "ipc://in"}).ingest == "ipc:///usr/in"


@pytest.mark.parametrize("text", ["600", "0600", "0o600", "'0600'"])
def test_modes_are_octal(read, text):
    assert read(f"ipc_mode: {text}").ipc_mode == 0o600


def test_a_systemd_credential_stands_in_for_the_key_file(read, tmp_path):
    settings = read("auth: {keys: /closed/daemon.key}", CREDENTIALS_DIRECTORY=str(tmp_path))
    assert settings.auth.keys.secret == bytes([1]) * 32


@pytest.mark.parametrize("host", ["0.0.0.0", "*", "[::]", "192.0.2.1", "eth0", "127.0.0.1.example"])
@pytest.mark.parametrize("socket", ["ingest", "reader"])
def test_the_network_needs_keys_or_consent(read, socket, host):
    text = f"{socket}: tcp://{host}:9000\n"
    with pytest.raises(ConfigError, match=rf":1: {socket}: .*anyone on the network.*allow_unauthenticated_network"):
        read(text)
    for auth in ("keys: daemon.key", "allow_unauthenticated_network: yes"):
        assert getattr(read(f"{text}auth: {{{auth}}}"), socket).endswith(":9000")


BOMB = "a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"{new}: &{new} [{', '.join(['*' + old] * 9)}]\n" for old, new in zip("abcdefghi", "bcdefghij", strict=True)
)
MISTAKES = {
    "\nshrad: {}": ":2: shrad: unknown key. Did you mean shard?",
    "streams:\n  a:\n    shard:\n      max-bytes: 1": ":4: streams.a.shard.max-bytes: unknown key. Did you mean max_b",
    "shard:\nmax_bytes: 1": ":2: max_bytes: unknown key. It belongs under shard or under retention",
    "shard:\n  root: x": ":2: shard.root: unknown key. It belongs at the top level",
    "log: {colour: red}": "The keys here are level, format",
    f"auth: {{clients: {{a: {{kye: {KEY}}}}}}}": "auth.clients.a.kye: unknown key. Did you mean key?",
    "root: a\n\nroot: b": ":3: root is already set on line 1",
    "streams:\n  2024: {}\n  '2024': {}": ":3: streams.2024 is already set on line 2",
    "streams:\n  ../up: {}": ":2: streams.../up: '../up' is not a valid stream name",
    "retention: {wait_for: [a/b]}": "retention.wait_for: 'a/b' is not a valid reader name",
    "retention: {max_age: 0}": "For no bound, write none",
    "retention: 5GB": "retention: is a section",
    "root: ~": "a bare ~ means no value",
    "root:": "root: has no value",
    "root: [a]": "root: takes one value",
    "root: $HOME/data": "not expanded",
    "root:data": "with a space after the colon",
    "root: a\n---\nroot: b": ":3: a second document",
    "shard:\n\tmax_age: 1": ":2: YAML takes no tab here",
    "\nroot:\N{NO-BREAK SPACE}a\nlog: {}": ":2: this holds a no-break space",
    "```yaml\nroot: a\n```": ":1: YAML takes no backtick here",
    "log: {level: info.}": "log.level: must be 'debug', 'info', 'warning' or 'error', not 'info.'",
    "root: 'a\n\n": "in what starts on line 1",
    "ingest: 7450": "ingest: needs a host and a port",
    "ingest: tcp://127.0.0.1:70000": "from 1 to 65535",
    "ingest: http://127.0.0.1:1": "not a tcp or ipc address",
    "ingest: ipc://@name": "abstract socket",
    f"ingest: ipc:///{'x' * 107}": "107 bytes",
    "reader: localhost:7450": "is the ingest address too",
    "ipc_mode: 432": "octal mode",
    "archive: {endpoint: 'http://127.0.0.1:1'}": "has no url",
    "archive: {allow_http: maybe}": "must be true or false",
    "auth: {keys: absent.key}": "absent.key: No such file",
    "auth: {keys: }": "auth.keys: has no value",
    f"auth: {{clients: {{a: {{key: {KEY}}}}}}}": "the daemon has no keys",
    f"auth: {{keys: daemon.key, clients: {{a: {{key: {KEY}}}, b: {{key: {KEY}}}}}}}": "a and b have the same key",
    "auth: {keys: daemon.key, clients: {a: {key: trainer.key}}}": "not a public key file",
    "auth: {keys: daemon.key, clients: {a: }}": "auth.clients.a.key: is missing",
    "auth: {keys: daemon.key, clients: {a: {read: true, key: trainer.pub}}}": 'For every stream, write ["*"]',
    "root: s3://bucket/prefix": "root: must be a path on this host",
    '"a\\nb": 1': "a\\nb: unknown key",
    "root: caf\xe9".encode("latin-1"): "Save it as UTF-8",
    "a: &a [*a]": "nested too deeply",
    "[" * 2000: "nested too deeply",
    BOMB: "expand too far",
    "#" * (2 << 20): "too large",
}


@pytest.mark.parametrize("text", MISTAKES, ids=MISTAKES.values())
def test_a_mistake_is_one_line_with_its_place(read, path, text):
    with pytest.raises(ConfigError) as caught:
        read(text)
    assert str(caught.value).startswith(str(path))
    assert MISTAKES[text] in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "archive",
    [
        "{url: 's3://b', access_key_id: a, secret_access_key: [hunter2]}",
        "{url: 's3://b', secret_access_key: hunter2}",
        "{url: 's3://b', secret_acces_key: hunter2}",
        "{secret_access_key:hunter2}",
        "{secret_access_key=hunter2}",
        "{secret_access_key hunter2}",
        "secret_access_key:hunter2",
        "{secret_access_key: *hunter2}",
        "{secret_access_key: !hunter2!x y}",
        "{secret_access_key: 'hunter2}",
        "{url: 's3://a:hunter2@b'}",
        "{url: 'https://b/c?token=hunter2'}",
    ],
)
def test_no_error_shows_a_secret(read, archive):
    with pytest.raises(ConfigError) as caught:
        read(f"archive: {archive}")
    assert "hunter2" not in str(caught.value)


@given(st.integers(0, len(EXAMPLE)), st.integers(0, 30), st.text("\n\t :-[]{}&*!|>'\"%#~a1,?\0", max_size=4))
def test_an_edited_example_loads_or_is_refused_in_one_line(tmp_path_factory, at, cut, typed):
    path = tmp_path_factory.getbasetemp() / "edited.yaml"
    path.write_text(EXAMPLE[:at] + typed + EXAMPLE[at + cut :])
    try:
        assert load(path, {}, {}).root.is_absolute()
    except ConfigError as error:
        assert str(error).startswith(str(path))
        assert "\n" not in str(error)


def test_check_prints_settings_that_load_again_and_starts_nothing(read, path):
    settings = read(re.sub(r"(?m)^  # ", "  ", EXAMPLE), {"shard_bytes": "1e6"})
    result = CliRunner().invoke(main, ["serve", "--check", "--shard-bytes", "1e6"], env={"TFSTREAM_CONFIG": str(path)})
    assert result.exit_code == 0
    assert "max_bytes: 1MB" in result.output
    assert read(result.output).document() == settings.document()
    assert not settings.root.exists()


@pytest.mark.parametrize("style", [[], ["--json"]])
def test_check_shows_no_secret(read, path, style):
    archive = "archive: {url: 's3://b', access_key_id: hunter2, secret_access_key: hunter2}"
    settings = read(f"{archive}\nauth: {{keys: daemon.key}}")
    assert settings.archive.secret_access_key.get_secret_value() == "hunter2"
    output = CliRunner().invoke(main, ["serve", "--check", "--config", str(path), *style]).output
    assert yaml.safe_load(output)["archive"]["url"] == "s3://b"
    for secret in ("hunter2", "01" * 32, r"\x01\x01"):
        assert secret not in output + repr(settings)


@pytest.mark.parametrize("arguments", [[], ["--check"]])
def test_the_check_refuses_an_archive_that_a_start_would(path, arguments):
    path.write_text("archive: {url: 'file://mnt/archive'}")
    result = tfstream_command("serve", "--config", path, *arguments, cwd=path.parent)
    assert (result.returncode, "three slashes" in result.stderr) == (2, True)


def test_a_bad_setting_exits_2(path):
    result = CliRunner().invoke(main, ["serve", "--config", str(path)])
    assert result.exit_code == 2
    assert result.output == f"Error: cannot read the configuration file {path}: No such file or directory\n"


@pytest.mark.parametrize("url", ["abfs://container@account.dfs.core.windows.net/prefix", "sftp://user@host/prefix"])
def test_an_archive_may_name_an_account_before_its_host(read, url):
    assert read(f"archive: {{url: '{url}'}}").archive.url == url
