from tests.support import run_page


def test_the_learning_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page("docs/learning.md")
