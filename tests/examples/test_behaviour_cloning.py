import random
import re
import runpy
from contextlib import redirect_stdout
from io import StringIO
from unittest import mock

import tfstream
from tests.adapters.torch.torch_process import apart
from tests.support import REPOSITORY


@apart
def test_cloning_the_best_beats_cloning_all_and_the_held_out_episodes_stay_so(tmp_path):
    example = runpy.run_path(str(REPOSITORY / "examples/behaviour_cloning.py"))

    def held_out():
        return {episode.id for episode in tfstream.open(tmp_path, example["STREAM"]).episodes(example["VALIDATION"])}

    # The recorder's random ids decide which episodes are held out.
    with mock.patch("secrets.randbits", random.Random(0).getrandbits), redirect_stdout(StringIO()) as output:
        example["record"](tmp_path, 100, seed=0)
        before = held_out()
        example["main"](tmp_path, episodes=200, epochs=5, games=5, seed=1)
    returns = {name: float(value) for name, value in re.findall(r"(all|best) +return +([\d.]+)", output.getvalue())}
    assert returns["best"] > 1.5 * returns["all"], output.getvalue()
    assert before < held_out()
