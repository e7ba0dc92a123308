"""`tfstream episodes` and `tfstream tail --where`."""

import json
from datetime import datetime

import numpy as np
import pytest
from click.testing import CliRunner

import tfstream
from tests.support import tfstream_command
from tfstream.cli import main


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    episode, step = np.divmod(np.arange(25), 10)
    flags = {"is_last": step == 9, "is_terminal": (step == 9) & (episode == 0)}
    with tfstream.Producer(root, "s") as producer:
        producer.send_batch({"episode_id": episode, "step": step, "reward": episode / 4, **flags})
    tfstream.open(root, "s").annotate(1, note="a\x1b[2J\n\x9b", score=float("nan"))
    return root


def test_episodes_as_a_table(root):
    output = invoke("episodes", root, "s").output
    assert "\x1b" not in output and "\x9b" not in output
    header, *rows = (line.split() for line in output.splitlines())
    assert header == ["ID", "STARTED", "LENGTH", "REWARD", "END", "ANNOTATIONS"]
    assert [[row[0], *row[3:6], row[-1]] for row in rows] == [
        ["0", "10", "0", "terminated", "-"],
        ["1", "10", "2.5", "truncated", "score=nan"],
        ["2", "5", "2.5", "incomplete", "-"],
    ]


def test_episodes_as_json(root):
    (shown,) = json.loads(invoke("episodes", root / "s", "--where", "episode.total_reward > 1", "--json").output)
    assert datetime.fromisoformat(shown.pop("started")).tzinfo is not None
    annotations = {"note": "a\x1b[2J\n\x9b", "score": "nan"}
    facts = {"id": 1, "length": 10, "complete": True, "terminated": False, "total_reward": 2.5}
    assert shown == {**facts, "annotations": annotations}


@pytest.mark.parametrize(
    ("where", "count", "offsets"),
    [("step == 1", 2, [11, 21]), ("episode.terminated", 3, [7, 8, 9]), ("is_last", 9, [9, 19]), ("is_last", 0, [])],
)
def test_tail_shows_the_last_samples_that_match(root, where, count, offsets):
    result = invoke("tail", root, "s", "-n", count, "--where", where, "--fields", "reward", "--json")
    assert result.exit_code == 0
    assert [json.loads(line)["offset"] for line in result.output.splitlines()] == offsets


@pytest.mark.parametrize("command", ["episodes", "tail"])
def test_a_wrong_condition_is_shown_with_its_place(root, command):
    result = invoke(command, root, "s", "--where", "step > 0 and rewrd > 1")
    assert result.exit_code == 1
    assert result.output.splitlines()[-2:] == ["    step > 0 and rewrd > 1", "                 ^^^^^"]
    nothing = tfstream_command(command, root, "s", "--where", "episode.scroe > 1")
    assert (nothing.returncode, nothing.stdout) == (0, "")
    assert nothing.stderr.count("selects none") == 1 and "did you mean episode.score?" in nothing.stderr
