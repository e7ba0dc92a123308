"""The README's code runs, links lead somewhere, and the reference pages list what exists."""

import ast
import contextlib
import os
import re
import subprocess
import sys
from collections import defaultdict

import pytest

import tfstream
from tests.isolated import assert_isolated, run_isolated
from tests.support import COMMAND, REPOSITORY, blocks_of, run_page, tfstream_command

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def follow_the_readme(folder):
    assert_isolated()  # it uses the default ports
    os.chdir(folder)
    with subprocess.Popen([*COMMAND, "serve"]) as daemon:
        try:
            names = run_page("README.md")
            return names["resume_at"], tfstream_command("ls").stdout
        finally:
            daemon.terminate()


def test_readme(tmp_path):
    position, listing = run_isolated(follow_the_readme, tmp_path)
    assert "cartpole" in listing
    assert not list(tfstream.Reader(tmp_path / "tfstream-data", "cartpole", start=position, follow=False))
    assert len(tfstream.tfrecord.load(tmp_path / "datasets/cartpole")["action"]) == 1000


def follow_the_tutorial(folder):
    assert_isolated()  # it uses the default ports
    os.chdir(folder)
    for name, code in zip(["simulate.py", "train.py", "epochs.py"], blocks_of("docs/tutorial.md"), strict=True):
        (folder / name).write_text(code)
    _, simulate, _, _, export = blocks_of("docs/tutorial.md", "sh")
    env = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}

    with contextlib.ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process

        daemon = start(*COMMAND, "serve")
        subprocess.run(["bash", "-ec", simulate], env=env, check=True)
        trainer = start(sys.executable, "train.py")
        first = [trainer.stdout.readline() for _ in range(10)]
        for process in (trainer, daemon):
            process.kill()
            process.wait()
        start(*COMMAND, "serve")
        start(sys.executable, "simulate.py")
        resumed = subprocess.check_output([sys.executable, "train.py"], text=True).splitlines()
        epochs = subprocess.check_output([sys.executable, "epochs.py"], text=True).splitlines()
        subprocess.run(["bash", "-ec", export], env=env, check=True)
        return first + resumed, epochs


def test_tutorial(tmp_path):
    lines, epochs = run_isolated(follow_the_tutorial, tmp_path)
    assert [int(line.split()[0]) for line in lines] == list(range(20_000, 300_001, 20_000))
    assert min(float(line.split()[-1]) for line in lines[:10]) < 0.1
    assert len(epochs) == 2 and float(epochs[-1].split()[-1]) < 0.1
    assert sum(tfstream.datasets.info(tmp_path / "datasets/pendulum").splits.values()) == 300_000


@pytest.mark.parametrize("page", ["producing", "video"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(f"docs/{page}.md")


@pytest.mark.parametrize(
    "page", [*PAGES, REPOSITORY / "CONTRIBUTING.md", REPOSITORY / "CHANGELOG.md"], ids=lambda page: page.name
)
def test_links(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(f"{target}#{anchor}")
    assert not broken


def test_the_files_that_the_contributors_guide_names_exist():
    named = re.findall(r"`([\w/]+\.py)`", prose(REPOSITORY / "CONTRIBUTING.md"))
    missing = [name for name in named if not any((REPOSITORY / top / name).exists() for top in (".", "tfstream"))]
    assert len(named) > 20 and all("NAME" in name for name in missing), missing


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/(\w+\.md)", prose(PAGES[0]))) == {page.name for page in PAGES[1:]}


def test_the_commands_page_lists_every_command():
    listed = re.findall(r"^\| `tfstream (\w+)", prose(REPOSITORY / "docs/commands.md"), re.MULTILINE)
    assert listed == re.findall(r"^  (\w+)  ", tfstream_command("--help").stdout, re.MULTILINE)


def test_the_reference_lists_every_public_name():
    listed = defaultdict(set)
    for module, names in re.findall(
        r"^\| `(tfstream[\w.]*)` \|(.*?)\|", prose(REPOSITORY / "docs/api.md"), re.MULTILINE
    ):
        listed[module].update(re.findall(r"`(\w+)`", names))
    assert len(listed) == 9
    for module, names in listed.items():
        path = REPOSITORY / module.replace(".", "/")
        source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()
        assert names == set(ast.literal_eval(re.search(r"__all__ = (\[.*?\])", source, re.DOTALL)[1])), module


@pytest.mark.parametrize("other", ["Reader", "Replay", "tfrecord.File", "datasets", "compat"])
def test_two_threads_may_use_public_names_for_the_first_time_at_once(other):
    script = """
import concurrent.futures, operator, sys, tfstream
with concurrent.futures.ThreadPoolExecutor(2) as pool:
    print(len(list(pool.map(lambda name: operator.attrgetter(name)(tfstream), ["Producer", sys.argv[1]]))))
"""
    assert subprocess.check_output([sys.executable, "-c", script, other], text=True) == "2\n"


def test_importing_loads_nothing_heavy():
    script = "import sys, tfstream; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "numpy" in loaded
    assert not loaded & {"zmq", "click", "pydantic", "yaml", "prometheus_client", "torch", "tensorflow"}
