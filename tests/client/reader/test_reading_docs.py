import pytest

from tests.support import run_page


@pytest.mark.parametrize("page", ["docs/reading.md", "docs/replay.md", "docs/windows.md"])
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)
