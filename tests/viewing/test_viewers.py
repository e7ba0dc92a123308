"""Live views with real viewers, where only loopback can be reached."""

import contextlib
import io
import os
import re
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

import tfstream
from tests.isolated import Namespace, run_isolated
from tests.programs import need
from tests.support import COMMAND, Daemon, wait_until

GREEN, PINK = (30, 200, 60), (230, 40, 160)

# With no GPU, drawing without a pause takes all cores, and screenshots wait behind it. This is also a slow viewer.
FEW_PICTURES = "{ const ask = requestAnimationFrame; requestAnimationFrame = draw => setTimeout(ask, 200, draw) }"


def start(folder, *arguments, **variables):
    """The command, and a function that gives what it has printed."""
    log = folder / "view.log"
    with open(log, "w") as file:
        env = {**os.environ, "HOME": str(folder / "home"), **variables}
        process = subprocess.Popen([*COMMAND, "view", *map(str, arguments)], stdout=file, stderr=file, env=env)
    return process, log.read_text


def listening(process):
    return [link.laddr for link in psutil.Process(process.pid).net_connections() if link.status == psutil.CONN_LISTEN]


def interrupt(process, said):
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 0 and "Traceback" not in said(), said()


def watch_in_a_browser(folder):
    from playwright.sync_api import sync_playwright

    from tests.viewing.recordings import curve, read_back

    def send(*colours):
        with tfstream.Producer(daemon.ingest, "s") as producer:
            for colour in colours:
                frame = np.zeros((120, 160, 3), np.uint8)
                frame[:, :80] = colour
                frame[:, 80:] = colour[::-1]
                producer.send({"camera": frame, "x": float(colour[0])})

    def after(last):
        with urllib.request.urlopen(f"{url}after/{last}") as answer:
            (folder / "piece.rrd").write_bytes(answer.read())
            return int(answer.headers["Piece"])

    def on_screen(colour):
        pixels = np.asarray(Image.open(io.BytesIO(page.screenshot(timeout=200_000))).convert("RGB")).astype(int)
        left, right = (np.nonzero(abs(pixels - half).max(axis=2) < 10)[1] for half in (colour, colour[::-1]))
        return min(len(left), len(right)) > 1000 and np.median(left) < np.median(right)

    daemon = Daemon(folder).start()
    view, said = start(folder, daemon.reader, "s", "--follow", "--web")
    url, port = wait_until(lambda: re.search(r"Open (http://127.0.0.1:(\d+)/\S+)\n.*\n", said())).groups()
    assert f"ssh -C -N -L {port}:127.0.0.1:{port} " in said()
    assert [address.ip for address in listening(view)] == ["127.0.0.1"] * 2
    for path in ("", "after/0", "guess/after/0"):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            urllib.request.urlopen(f"http://127.0.0.1:{port}/{path}")

    # While nobody watches, nothing is queued. The next piece holds the newest frame, and few others.
    send((1, 1, 1))
    wait_until(lambda: after(1) == 2)
    send(*[(2, 2, 2)] * 600, GREEN)
    wait_until(lambda: after(2) == 3)
    piece = read_back(folder / "piece.rrd")
    frames = piece["/camera", "EncodedImage:blob"]
    assert max(frames) == 601 and len(frames) <= 32 and curve(piece, "/x")[601] == GREEN[0]

    with sync_playwright() as playwright:
        flags = ["--enable-unsafe-swiftshader", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path="/usr/bin/chromium", args=flags)
        page = browser.new_page(viewport={"width": 200, "height": 300})
        page.add_init_script(FEW_PICTURES)
        requests = []
        refusals = []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: "Content Security" in message.text and refusals.append(message.text))
        page.goto(url, timeout=200_000)
        wait_until(lambda: on_screen(GREEN), 200)
        daemon.kill()
        daemon.start()
        send(PINK)
        wait_until(lambda: on_screen(PINK), 200)
        interrupt(view, said)
    assert not refusals and all(re.match(f"(blob:)?http://127.0.0.1:{port}/", each) for each in requests)
    assert not (folder / "home").exists()  # where Rerun would keep its settings and its usage reports


@pytest.mark.timeout(600)
def test_a_browser_shows_the_live_camera_across_a_restart_of_the_daemon(tmp_path):
    need("chromium", "/usr/bin/chromium")
    with Namespace(counts_ipv6=False) as namespace:
        namespace.run(watch_in_a_browser, tmp_path, timeout=550)


def follow_into_a_file(folder):
    from tests.viewing.recordings import curve, read_back

    view, said = start(folder, folder, "s", "--follow", "--save", folder / "out.rrd")
    with tfstream.Producer(folder, "s") as producer:
        producer.send({"x": 1.0})
    wait_until(lambda: "curves: x" in said())
    with tfstream.Producer(folder, "s", schema={"y": tfstream.Field("float64", default=0.0)}) as producer:
        producer.send({"x": 2.0, "y": 3.0})
    wait_until(lambda: "curves: x, y" in said())
    assert not (folder / "out.rrd").exists()
    interrupt(view, said)
    with pytest.warns(Warning, match="no footer"):  # whose index would have grown in memory
        recording = read_back(folder / "out.rrd")
    return curve(recording, "/x"), curve(recording, "/y")


def test_ctrl_c_completes_the_file_of_a_live_view_with_fields_that_joined(tmp_path):
    assert run_isolated(follow_into_a_file, tmp_path) == ({0: 1, 1: 2}, {1: 3})


def follow_a_viewer_that_comes_and_goes(folder):
    import rerun_cli

    from tests.viewing.recordings import curve, read_back

    def start_viewer(name):
        command = [Path(rerun_cli.__file__).with_name("rerun"), "--port=9876", "--save", folder / name]
        return subprocess.Popen(command, env={**os.environ, "CI": "1", "HOME": str(folder / "home")})

    def has_come(name):
        """Sends one more sample, and tells whether the layout and a sample have arrived."""
        producer.send({"x": 7.0, "u": rng.random((40, 40))})
        data = (folder / name).read_bytes() if (folder / name).exists() else b""
        return b"ViewBlueprint" in data and data.count(b"/_sample") > 3

    rng = np.random.default_rng(0)
    with tfstream.Producer(folder, "s") as producer:
        has_come("none")
        producer.flush()
        view, said = start(folder, folder, "s", "--follow", "--connect", "127.0.0.1:9876")
        for name in ("first.rrd", "second.rrd"):
            viewer = start_viewer(name)
            wait_until(lambda name=name: has_come(name))
            viewer.kill()
            viewer.wait()
        assert set(curve(read_back(folder / "second.rrd"), "/x").values()) == {7}
        with socket.create_server(("127.0.0.1", 9876)) as hung:  # it takes connections, and reads nothing
            hung.settimeout(0.05)
            links = []

            def connected():
                has_come("none")
                with contextlib.suppress(TimeoutError):
                    links.append(hung.accept())
                return len(links) == 2  # the probe, and the SDK

            wait_until(connected)
            interrupt(view, said)


def test_a_live_view_outlasts_a_viewer_that_is_absent_closed_or_hung(tmp_path):
    run_isolated(follow_a_viewer_that_comes_and_goes, tmp_path)


def end_a_window(folder):
    """With no screen to open it on, a program that reads nothing stands in for Rerun's."""
    program = folder / "path/rerun_cli/rerun"
    program.parent.mkdir(parents=True)
    program.with_name("__init__.py").touch()
    program.write_text(
        f'#!/bin/sh\necho "$CI $*" > {folder}/arguments\nexec {sys.executable} -c "import signal; signal.pause()"'
    )
    program.chmod(0o755)
    with tfstream.Producer(folder, "s") as producer:
        producer.send({"u": np.random.default_rng(0).random((300, 300))})  # more than a pipe holds
    path = f"{folder}/path:{os.environ['PYTHONPATH']}"
    for number, status in ((signal.SIGINT, 0), (signal.SIGKILL, -signal.SIGKILL)):
        view, said = start(folder, folder, "s", DISPLAY=":0", PYTHONPATH=path)
        wait_until(lambda: (folder / "arguments").exists() and (folder / "arguments").read_text())
        assert (folder / "arguments").read_text().startswith("1 - --bind=127.0.0.1")
        (folder / "arguments").unlink()
        (window,) = psutil.Process(view.pid).children()
        view.send_signal(number)
        assert view.wait(60) == status, said()
        wait_until(lambda window=window: not window.is_running())


def test_the_window_ends_with_the_command(tmp_path):
    run_isolated(end_a_window, tmp_path)
