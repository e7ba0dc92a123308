"""A small network, in numpy, that learns how an observation changes under an action."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from tfstream.schema.batch import Array

_HIDDEN = 32
_SCALE = np.array([1, 1, 8], np.float32)  # the pendulum's cosine, sine and angular speed are about this large


class Transitions:
    """Pairs each step with the next of its episode. Episodes interleave, and run on from batch to batch."""

    def __init__(self) -> None:
        self._waiting: dict[str, Array] = {}  # the latest step of each episode that has not ended

    def of(self, batch: Mapping[str, Array]) -> tuple[Array, Array, Array]:
        """Observations, actions and next observations."""
        rows = {key: np.concatenate([self._waiting.get(key, column[:0]), column]) for key, column in batch.items()}
        order = np.argsort(rows["episode_id"], kind="stable")
        rows = {key: column[order] for key, column in rows.items()}
        followed = np.append(np.diff(rows["episode_id"]) == 0, False)
        self._waiting = {key: column[~followed & ~rows["is_last"]] for key, column in rows.items()}
        now = np.flatnonzero(followed)
        return rows["observation"][now], rows["action"][now], rows["observation"][now + 1]


class Dynamics:
    """A multilayer perceptron that predicts the change of the observation."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        sizes = (4, _HIDDEN, _HIDDEN, 3)
        # A layer's last row is its bias.
        self._layers = [np.vstack([random.normal(0, n**-0.5, (n, m)), np.zeros(m)]) for n, m in pairwise(sizes)]
        self._moments = [np.zeros((2, *layer.shape)) for layer in self._layers]
        self._updates = 0

    def error(self, observations: Array, actions: Array, following: Array) -> float:
        """The mean squared error of the predicted next observations."""
        return float(np.mean((observations + self._forward(observations, actions)[-1] - following) ** 2))

    def fit(self, observations: Array, actions: Array, following: Array) -> None:
        """One step of Adam."""
        *inputs, change = self._forward(observations, actions)
        slope = (observations + change - following) / len(change)
        self._updates += 1
        rate = 0.004 / (1 + self._updates / 150) * (1 - 0.99**self._updates) ** 0.5 / (1 - 0.9**self._updates)
        for layer, (mean, square), given in reversed(list(zip(self._layers, self._moments, inputs, strict=True))):
            gradient = np.vstack([given.T @ slope, slope.sum(axis=0)])
            slope = (slope @ layer[:-1].T) * (1 - given**2)
            mean += 0.1 * (gradient - mean)
            square += 0.01 * (gradient**2 - square)
            layer -= rate * mean / (np.sqrt(square) + 1e-8)

    def _forward(self, observations: Array, actions: Array) -> list[Array]:
        values = [np.hstack([observations / _SCALE, actions / 2])]
        for layer in self._layers:
            out = values[-1] @ layer[:-1] + layer[-1]
            values.append(out if layer is self._layers[-1] else np.tanh(out))
        return values
