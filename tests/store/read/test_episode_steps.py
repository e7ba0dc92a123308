"""The journals' copy of the episode fields."""

import numpy as np

from tfstream import Producer
from tfstream.store.format.journal import Journal
from tfstream.store.read import episode_steps
from tfstream.store.read.root_source import RootSource


def test_readers_that_share_a_view_do_not_make_it_read_the_journal_again(tmp_path, monkeypatch):
    monkeypatch.setattr(episode_steps, "_LAGGARD_STEPS", 25)
    with Producer(tmp_path, "s") as producer:
        view, opened = RootSource(tmp_path, "s"), []
        for start in range(0, 200, 10):
            producer.send_batch({"episode_id": np.ones(10, int), "step": np.arange(start, start + 10)})
            producer.flush()
            for low in (start, start, max(0, start - 15)):
                assert view.steps(low, start + 10)["step"].tolist() == list(range(low, start + 10))
            if not start:
                monkeypatch.setattr(Journal, "__init__", counted(Journal.__init__, opened))
        assert not opened
        assert view.steps(3, 200)["step"].tolist() == list(range(3, 200)) and len(opened) == 1
        view.close()


def counted(function, calls):
    return lambda *arguments: calls.append(1) or function(*arguments)
