import re
import runpy
from contextlib import redirect_stdout
from io import StringIO

import tfstream
from tests.adapters.torch.torch_process import apart
from tests.support import REPOSITORY


@apart
def test_cloning_the_best_beats_cloning_all_and_the_held_out_episodes_stay_so(tmp_path):
    example = runpy.run_path(str(REPOSITORY / "examples/behaviour_cloning.py"))

    def held_out():
        return {episode.id for episode in tfstream.open(tmp_path, example["STREAM"]).episodes(example["VALIDATION"])}

    example["record"](tmp_path, 100)
    before = held_out()
    with redirect_stdout(StringIO()) as output:
        example["main"](tmp_path, episodes=150, epochs=4, games=5)
    returns = {name: float(value) for name, value in re.findall(r"(all|best) +return +([\d.]+)", output.getvalue())}
    assert returns["best"] > 1.5 * returns["all"], output.getvalue()
    assert before < held_out()
