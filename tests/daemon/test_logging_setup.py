import io
import json
import logging
import os
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tfstream.daemon import logging_setup

log = logging.getLogger("tfstream.test")


@pytest.fixture
def configure(monkeypatch):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])

    def configure(level="info", format="text", stream=None):
        stream = stream or io.StringIO()
        logging.getLogger().handlers.clear()
        monkeypatch.setattr(sys, "stderr", stream)
        logging_setup.configure(level, format)
        return stream

    yield configure
    logging.getLogger("tfstream").setLevel(logging.NOTSET)
    logging.captureWarnings(False)


@given(st.text() | st.text("\n\r\x1b\x85\u2028\u202e\0<3>%s"))
def test_any_text_is_one_line(configure, text):
    for format in ("text", "json"):
        stream = configure(format=format)
        log.warning("refused %s", text)
        assert stream.getvalue()[:-1].isprintable()
    assert json.loads(stream.getvalue())["message"] == f"refused {text}"


def test_a_traceback_and_a_huge_message_are_one_short_line(configure):
    stream = configure()
    try:
        raise ValueError("first\nsecond")
    except ValueError:
        log.exception("failed: %s", "x" * 10**6)
    [line] = stream.getvalue().splitlines()
    assert line.endswith(r"ValueError: first\nsecond")
    assert len(line) < 3000


def test_a_flood_is_cut_and_counted_and_hides_nothing_else(configure, monkeypatch):
    now = 0.0
    monkeypatch.setattr(logging_setup, "monotonic", lambda: now)
    stream = configure()
    for number in range(1001):
        now = logging_setup.PERIOD * (number == 1000)
        log.warning(f"refused {number}")
    log.error("the disk failed")
    lines = stream.getvalue().splitlines()
    assert len(lines) == logging_setup.BURST + 2
    assert lines[-2].endswith(f"refused 1000 ({1000 - logging_setup.BURST} lines like this were skipped)")
    assert lines[-1].endswith("error   the disk failed")


def test_the_level_changes_and_other_libraries_stay_quiet(configure):
    stream = configure("warning")
    log.info("hidden")
    logging_setup.configure("debug", "json")
    log.debug("shown")
    logging.getLogger("other").debug("hidden")
    assert json.loads(stream.getvalue())["message"] == "shown"


@pytest.mark.parametrize("ours", [True, False])
def test_journald_gets_a_priority_and_no_time(configure, monkeypatch, tmp_path, ours):
    with open(tmp_path / "journal", "w") as stream:
        status = os.fstat(stream.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino if ours else 0}")
        configure(stream=stream)
        log.warning("careful")
    assert ((tmp_path / "journal").read_text() == "<4>careful\n") == ours
