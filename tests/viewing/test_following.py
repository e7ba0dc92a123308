"""Which steps a live view picks, round by round."""

import random
import types

import pytest

import tfstream
from tfstream.client.sources.source_set import SourceSet
from tfstream.viewing import choosing


class Live:
    def __init__(self, root, producer, clock):
        self.producer = producer
        self.clock = clock
        self.sources = SourceSet(root, "s")
        self.follower = choosing.Follower(choosing.Chooser(self.sources.all[0], None, ()))

    def round(self, steps, seconds=0.1, most=500):
        """Sends (id, step, is_last) tuples. Returns the (id, step) pairs that are picked."""
        for episode, step, last in steps:
            self.producer.send({"episode_id": episode, "step": step, "is_last": last})
        self.producer.flush()
        self.clock.now += seconds
        self.sources.all[0].refresh()
        return [row[:2] for run in self.follower.advance(most) for row in run.tolist()]


@pytest.fixture
def live(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(choosing, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    with tfstream.Producer(tmp_path, "s") as producer:
        yield Live(tmp_path, producer, clock)


@pytest.mark.parametrize("simulators", [1, 5])
def test_it_shows_whole_episodes_one_after_the_other(live, simulators):
    rng = random.Random(simulators)
    running = [[episode, 1] for episode in range(simulators)]
    lengths = dict.fromkeys(range(simulators), 1)
    sent = [(episode, 0) for episode in range(simulators)]
    shown = live.round([(*step, False) for step in sent])
    for _ in range(40):
        steps = []
        for _ in range(rng.randrange(1, 20)):
            episode, step = state = rng.choice(running)
            steps.append((episode, step, rng.random() < 0.15))
            state[:] = (episode + simulators, 0) if steps[-1][2] else (episode, step + 1)
            lengths[episode] = step + 1
        sent += [step[:2] for step in steps]
        shown += live.round(steps)
    episodes = list(dict.fromkeys(episode for episode, _ in shown))
    assert shown == [(episode, step) for episode in episodes for step in range(lengths[episode])]
    assert shown == sent if simulators == 1 else len(episodes) > 5


def test_it_leaves_a_simulator_that_has_died(live):
    assert live.round([(1, 0, False), (2, 0, False)]) == [(1, 0)]
    assert live.round([(2, 1, False), (2, 2, False), (2, 3, False)], seconds=60) == []  # all may have paused
    assert live.round([(2, 4, False)], seconds=3) == [(2, step) for step in range(5)]


def test_it_stays_with_one_of_several_slow_simulators(live):
    shown = []
    for step in range(3):
        for episode in (1, 2, 3):
            shown += live.round([(episode, step, False)], seconds=10)
    assert shown == [(1, 0), (1, 1), (1, 2)]


def test_it_skips_to_the_newest_steps(live):
    assert live.round([(1, step, False) for step in range(100)], most=2) == [(1, 98), (1, 99)]
    assert live.round([]) == []
