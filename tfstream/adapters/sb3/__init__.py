"""A replay buffer for Stable-Baselines3 that lives in a stream. Start at `replay_buffer`.

It writes the Gymnasium recorder's rows, so a transition is a row and the next one of its episode. `episode_writer`
sends them, `extent` counts those that are in the buffer, and a `Replay` draws them. All three are made on first use,
so a model that is loaded only to predict needs no stream. `saved_model` ties a model to its stream across
restarts. Everything runs on the thread that trains.
"""

from tfstream.adapters.sb3.replay_buffer import ReplayBuffer

__all__ = ["ReplayBuffer"]

# A saved model names the class by its module, so that must be the public one.
ReplayBuffer.__module__ = __name__
