"""Runs a CartPole example, and kills an actor, the learner and the daemon in turn, with SIGKILL.

    python -m tests.examples.cartpole [ppo] [dqn] [--seeds 0 1 2]

Each run must reach a mean return of 450. `test_cartpole.py` has the brief form.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tfstream
from tests.support import REPOSITORY, Daemon, wait_until

GOAL = 450
MAX_LAG = 4  # as in the PPO example
ROUNDS = {"ppo": 150, "dqn": 80}
WATCHED = REPOSITORY / "tests/examples/watched.py"


class Run:
    """One example's processes. Each life of the learner leaves what it printed, and a journal of what it read."""

    def __init__(self, example, daemon, folder, seed, rounds):
        self.daemon, self.folder, self.seed, self.rounds = daemon, Path(folder), seed, rounds
        self.script = REPOSITORY / f"examples/{example}_cartpole.py"
        self.processes = []
        self.lives = 0
        self.actors = []
        self.learner = None

    def start(self, role, seed, program=(), **options):
        command = [sys.executable, *program, self.script, "--role", role, "--seed", seed, "--rounds", self.rounds]
        command += ["--ingest", self.daemon.ingest, "--reader", self.daemon.reader, "--stream", "run"]
        self.processes.append(subprocess.Popen(list(map(str, command)), cwd=self.folder, **options))
        return self.processes[-1]

    def start_actor(self):
        self.actors.append(self.start("actor", 10 * self.seed + len(self.actors)))

    def start_learner(self):
        self.lives += 1
        with open(self.folder / "printed", "a") as printed:
            self.learner = self.start("learner", self.seed, [WATCHED, f"journal{self.lives}"], stdout=printed)

    def curve(self):
        """The mean return, by round."""
        lines = re.findall(r"round +(\d+) .* ([\d.]+)\n", (self.folder / "printed").read_text())
        return {int(number): float(mean) for number, mean in lines}

    def journal(self, life):
        path = self.folder / f"journal{life}"
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def wait_for(self, condition, what):
        def holds():
            assert self.learner.poll() in (None, 0) and self.actors[-1].poll() is None, "a process has failed"
            return condition()

        wait_until(holds, 240, what)

    @contextlib.contextmanager
    def after(self, life, batches):
        """Its block runs once that life of the learner has had so many batches, and before it has had two more."""
        self.wait_for(lambda: len(self.journal(life)) >= batches, f"batch {batches} of the learner's life {life}")
        yield
        self.hold(life, batches).unlink()

    def hold(self, life, batches):
        return self.folder / f"journal{life}.hold{batches + 1}"

    def train(self):
        """The kills come in the first half, while the return still rises. Returns the curve."""
        actor_kill = 1, self.rounds // 8
        learner_kill = 1, self.rounds // 40 * 10 + 2  # soon after a checkpoint, so that some training is lost
        daemon_kill = 2, self.rounds // 8
        for moment in (actor_kill, learner_kill, daemon_kill):
            self.hold(*moment).touch()
        try:
            self.start_learner()
            self.start_actor()
            self.start_actor()
            with self.after(*actor_kill):
                self.actors[0].kill()
            self.start_actor()
            with self.after(*learner_kill):
                self.learner.kill()
                self.learner.wait()
            self.start_learner()
            with self.after(*daemon_kill):
                self.daemon.kill()
            self.daemon.start()
            self.wait_for(lambda: self.learner.poll() == 0, "the last round")
            assert [actor.poll() for actor in self.actors[1:]] == [None, None]
        finally:
            for process in self.processes:
                process.kill()
                process.wait()
        self.check_steps()
        self.check_training()
        return self.curve()

    def check_steps(self):
        rows = tfstream.open(self.daemon.reader, "run").read(fields=["episode_id", "step"])
        assert len(np.unique([rows["episode_id"], rows["step"]], axis=1).T) == len(rows.offsets), "a step came twice"

    def check_training(self):
        """The final model has had the first life's batches up to its checkpoint, and then all of the second's."""
        first, second = self.journal(1), self.journal(2)
        kept = self.rounds - len(second)
        assert 0 < kept <= len(first) < self.rounds, "the learner did not resume from a checkpoint"
        assert second[0]["resumed"] == first[kept - 1]["state"]
        assert second[0]["version"] > first[-1]["version"]
        batches = first[:kept] + second
        unrolls = [tuple(unroll) for batch in batches for unroll in batch["unrolls"]]
        assert len({unroll[:2] for unroll in unrolls}) == len(unrolls), "an unroll was trained on twice"
        for batch in batches:
            assert all(0 <= batch["version"] - version <= MAX_LAG for *_, version in batch["unrolls"])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("examples", nargs="*", help="by default both")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    missed = 0
    for example in options.examples or ROUNDS:
        for seed in options.seeds:
            began = time.monotonic()
            with tempfile.TemporaryDirectory() as folder, Daemon(Path(folder) / "daemon") as daemon:
                curve = Run(example, daemon, folder, seed, ROUNDS[example]).train()
            reached = [number for number, mean in curve.items() if mean >= GOAL]
            missed += not reached
            verdict = f"reached {GOAL} in round {reached[0]}" if reached else f"MISSED {GOAL}"
            means = " ".join(f"{mean:.0f}" for mean in curve.values())
            print(f"{example}, seed {seed}, {time.monotonic() - began:.0f} s: {verdict}. {means}", flush=True)
    sys.exit(1 if missed else 0)


if __name__ == "__main__":
    main()
