"""Keys and file names come from other people. No command, error or log line lets them act on a terminal."""

import logging
import shutil
import traceback

import pytest
from click.testing import CliRunner

import tfstream
from tfstream.cli import main

HOSTILE = "\x1b]0;title\x07\x9b2J\u202e\nforged"
SHOWN = r"\x1b]0;title\x07\x9b2J\u202e\nforged"


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for root in ("root", f"root{HOSTILE}"):
        with tfstream.Producer(root, "s") as producer:
            producer.send({HOSTILE: 1, "text": HOSTILE})
    (tmp_path / f"empty{HOSTILE}").mkdir()
    (tmp_path / "sound").mkdir()
    tfstream.tfrecord.write(f"sound/{HOSTILE}.tfrecord", [{HOSTILE: 1}] * 2)
    shutil.copytree("sound", "damaged")
    with open(f"damaged/{HOSTILE}.tfrecord", "ab") as file:
        file.write(b"no record" * 9)


@pytest.mark.parametrize(
    "arguments",
    [
        ["tail", "root", "s"],
        ["tail", "root", "s", "--fields", "typo"],
        ["tail", "damaged"],
        ["tail", "root", "s", "--where", "typo"],
        ["episodes", "root", "s"],
        ["stats", "root", "s"],
        ["ls", f"empty{HOSTILE}"],
        ["ls", f"absent{HOSTILE}"],
        ["inspect", "root", "s"],
        ["inspect", "damaged"],
        ["verify", "sound"],
        ["verify", "damaged"],
        ["verify", f"root{HOSTILE}"],
        ["index", "sound"],
        ["index", "damaged"],
        ["repair", "damaged", "--yes"],
        ["restore", f"file:///absent{HOSTILE}x", "new"],
        ["finish", f"root{HOSTILE}/s", "s"],
        ["finish", "root", "s", HOSTILE],
        ["convert", "damaged", "out.tfrecord"],
        ["convert", "sound", f"{HOSTILE}.tfrecord"],
        ["export", "root", "s", "out", "--fields", "typo"],
        ["export", "root", "s", "out", "--where", f"field({HOSTILE!r}) == typo"],
        ["annotate", "root", "s", "1", f"{HOSTILE}=1"],
        ["keygen", f"key{HOSTILE}"],
        ["serve", "--check", "--config", HOSTILE],
    ],
    ids=lambda arguments: " ".join(arguments).replace(HOSTILE, "HOSTILE"),
)
def test_commands(arguments):
    output = CliRunner().invoke(main, arguments, color=True).output
    assert SHOWN in output
    assert all(line.isprintable() and not line.startswith("forged") for line in output.split("\n"))


def test_tracebacks():
    with pytest.raises(tfstream.SchemaError) as raised:
        next(tfstream.Reader("root", "s", fields=["typo"]))
    assert SHOWN in "".join(traceback.format_exception(raised.value))
    assert str(raised.value).isprintable()


def test_log_lines(caplog):
    with caplog.at_level(logging.WARNING, "tfstream"):
        next(tfstream.Reader([f"empty{HOSTILE}", "root"], "s", timeout=60))
    assert SHOWN in caplog.text
    assert all(message.isprintable() for message in caplog.messages)
