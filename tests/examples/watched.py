"""`watched.py JOURNAL EXAMPLE ARGUMENTS...` runs an example's learner, and adds a line to JOURNAL for each batch.

A line has the newest `version`, the `state` that resumes after the batch, the state that the learner `resumed` from,
and for a Reader each unroll's `env_id`, first `env_step` and first `version`. After line N the learner waits while
there is a file JOURNAL.holdN, so that it cannot outrun a test that is starved of CPU.
"""

import itertools
import json
import os
import runpy
import sys
import time

import numpy as np

import tfstream

journal = sys.argv[1]
known = {"resumed": None}
lines = itertools.count(1)


def note(**line):
    with open(journal, "a") as file:
        file.write(json.dumps({**known, **line}) + "\n")
    hold = f"{journal}.hold{next(lines)}"
    while os.path.exists(hold):
        time.sleep(0.02)


class Publisher(tfstream.Publisher):
    def publish(self, tree):
        known["version"] = super().publish(tree)
        return known["version"]


class Reader(tfstream.Reader):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        known["resumed"] = options["start"]

    def __next__(self):
        batch = super().__next__()
        assert (np.diff(batch["env_step"]) == 1).all() and not np.diff(batch["env_id"]).any()
        unrolls = np.stack([batch[key][:, 0] for key in ("env_id", "env_step", "version")], axis=1)
        note(state=batch.position, unrolls=unrolls.tolist())
        return batch


class Replay(tfstream.Replay):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        known["resumed"] = state

    def sample(self):
        batch = super().sample()
        note(state=self.state_dict(), unrolls=[])
        return batch


tfstream.Publisher, tfstream.Reader, tfstream.Replay = Publisher, Reader, Replay
del sys.argv[:2]
runpy.run_path(sys.argv[0], run_name="__main__")
