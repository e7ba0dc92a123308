"""`Record`: one row for each step of a single environment. `step` is a hot path, and avoids calls."""

from __future__ import annotations

import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import VectorEnv

from tfstream.adapters.gymnasium.info_fields import InfoValues
from tfstream.adapters.gymnasium.recorder import Recorder
from tfstream.adapters.gymnasium.row_fields import RowFields
from tfstream.client.producer import Producer
from tfstream.errors import BadArgument, SchemaError


@dataclass(slots=True)
class _PendingRow:
    """The observation that waits for its action."""

    observation: Any = None  # None between episodes
    info: InfoValues = field(default_factory=dict)
    episode: int = 0
    step: int = 0
    carried: dict[str, Any] = field(default_factory=dict)  # of the last step's extras
    env_id: int = field(default_factory=lambda: secrets.randbits(63))
    env_step: int = 0

    def number(self, row: dict[str, Any]) -> None:
        """Gives `row` the next place in the environment's sequence. If it is then not stored, that leaves a gap."""
        row["env_id"] = self.env_id
        row["env_step"] = self.env_step
        self.env_step += 1

    def end(self, fields: RowFields, *, terminal: bool = False) -> None:
        """Sends the episode's final row, if one is under way."""
        under_way = self.observation is not None and self.step > 0 and fields.sent
        observation = self.observation
        self.observation = None
        if under_way:
            row = {"observation": observation, **fields.blanks(), "episode_id": self.episode, "step": self.step}
            row.update(self.carried, is_first=False, is_last=True, is_terminal=terminal)
            if fields.unrolls:
                self.number(row)
            if fields.infos.keys:
                row.update(fields.infos.row(self.info))
            fields.producer.send(row)

    def with_new_ids(self) -> _PendingRow:
        return replace(self, episode=secrets.randbits(63), env_id=secrets.randbits(63), env_step=0)


class Record(Recorder, gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sends every step of `env` to a producer, which stays the caller's to flush and close.

    Args:
        env: the environment. Its spaces give the fields that neither the producer nor its stream declares.
        producer: where the steps go. Recorders may share one.
        info_keys: the keys of `info` to keep, such as "speed" or "episode/r".
        unrolls: add `env_id` and `env_step`, so that a reader's `by=("env_id", "env_step")` crosses resets.
        carry: the extras that an episode's final row repeats from the step before. The others are zero there.
    """

    def __init__(
        self,
        env: gymnasium.Env[Any, Any],
        producer: Producer,
        *,
        info_keys: Iterable[str] = (),
        unrolls: bool = False,
        carry: Iterable[str] = (),
    ) -> None:
        if isinstance(env, VectorEnv):
            raise BadArgument("this is a vector environment: record it with RecordVector")
        super().__init__(env)
        self._resets_itself = any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in _wrappers_of(env))
        self._pending = _PendingRow()
        self._attach(RowFields(env.observation_space, env.action_space, producer, info_keys, unrolls, carry))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode. One that is under way ends as if it had been truncated."""
        self._pending.end(self._fields)
        observation, info = self._env.reset(seed=seed, options=options)
        self._begin(observation, info)
        return observation, info

    def step(
        self, action: Any, extras: Mapping[str, Any] | None = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Steps the environment. `extras` are further fields of this step's row, such as `{"log_prob": -0.7}`."""
        pending = self._pending
        fields = self._fields
        if pending.observation is None:
            if not self._resets_itself:
                raise ResetNeeded("no episode is under way. Call reset() first")
            observation, reward, terminated, truncated, info = self._env.step(action)
            self._begin(observation, info)
            return observation, reward, terminated, truncated, info
        row = {
            "observation": pending.observation,
            "action": fields.copy_action(action),
            "reward": 0.0,
            "episode_id": pending.episode,
            "step": pending.step,
            "is_first": pending.step == 0,
            "is_last": False,
            "is_terminal": False,
        }
        if extras:
            fields.add_extras(row, extras)
        if fields.carry:
            pending.carried = fields.carried(row)
        result: tuple[Any, Any, bool, bool, dict[str, Any]] = self._env.step(action)
        if fields.unrolls:
            pending.number(row)
        observation, reward, terminated, truncated, info = result
        pending.observation = None  # ends the episode if the new observation cannot be copied
        pending.step += 1
        pending.observation = fields.copy_observation(observation)
        infos = fields.infos
        try:
            if infos.keys:
                before = pending.info
                pending.info = {}  # stays empty if the new info is refused
                pending.info = infos.copy_chosen(info)
                if not fields.declared:
                    infos.note_keys(info)
                    fields.declare([before, pending.info])
                row.update(infos.row(before))
            elif not fields.declared:
                fields.declare([])
            if type(reward) is np.ndarray and reward.size == 1 and fields.scalar_reward:
                reward = reward.reshape(())
            row["reward"] = reward
            fields.producer.send(row)
            fields.sent = True
        except SchemaError as error:
            raise fields.explained(error) from None
        finally:
            if terminated or truncated:
                pending.end(fields, terminal=bool(terminated))
                infos.report_missing(info)
        return result

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """A name that no wrapper has goes to the wrapped environment, since a recorder takes no new attributes."""
        if hasattr(self, name):
            return super().set_wrapper_attr(name, value, force=force)
        return bool(self._env.set_wrapper_attr(name, value, force=force))

    def _begin(self, observation: Any, info: Mapping[str, Any]) -> None:
        pending = self._pending
        fields = self._fields
        pending.episode = secrets.randbits(63)
        pending.step = 0
        pending.info = {}
        pending.observation = fields.copy_observation(observation)
        if fields.infos.keys:
            fields.infos.note_keys(info)
            pending.info = fields.infos.copy_chosen(info)


def _wrappers_of(env: Any) -> Iterable[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
