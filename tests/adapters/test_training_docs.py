import os
import subprocess
import sys

from tests.support import REPOSITORY, run_page


def test_the_examples_of_the_page_run_in_order(tmp_path):
    """In a process of its own, because the page forks loader workers, which is unsafe once TensorFlow has run."""
    command = [sys.executable, "-c", "from tests.support import run_page; run_page('docs/training.md')"]
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr


def test_the_recording_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/recording.md")
