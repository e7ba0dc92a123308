import pytest

from tests.examples.cartpole import Run


@pytest.mark.parametrize("example", ["ppo", "dqn"])
def test_it_learns_although_an_actor_the_learner_and_the_daemon_are_killed(daemon, tmp_path, example):
    curve = Run(example, daemon, tmp_path, seed=0, rounds=40).train()
    assert max(curve.values()) > 60, curve  # a random policy gets 22
