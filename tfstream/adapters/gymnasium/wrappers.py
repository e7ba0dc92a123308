"""Records Gymnasium environments as episodes.

A row holds an observation and its `info`, then the action taken on it and the reward that it earned. An episode's final
observation has a row of its own. Whatever waits for its row is a copy, because environments reuse their buffers.

A recorder moves on to the next step before it checks and sends a row. So a row that is refused leaves a gap, and the
later rows are still true.
"""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from tfstream.adapters.gymnasium.autoreset import Autoreset
from tfstream.adapters.gymnasium.infos import Values, VectorInfo
from tfstream.adapters.gymnasium.recorder import Recorder
from tfstream.adapters.gymnasium.row_fields import RowFields, map_leaves, same_values
from tfstream.client.producer import Producer
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.arrays import as_array, objects
from tfstream.schema.batch import Array


@dataclass(slots=True)
class _Pending:
    """The row that waits for its action."""

    observation: Any = None  # None between episodes
    info: Values = field(default_factory=dict)
    episode: int = 0
    step: int = 0

    def end(self, layout: RowFields, *, terminal: bool = False) -> None:
        under_way = self.observation is not None and self.step > 0 and layout.sent
        observation = self.observation
        self.observation = None
        if under_way:
            row = {"observation": observation, **layout.blanks(), "episode_id": self.episode, "step": self.step}
            row.update(is_first=False, is_last=True, is_terminal=terminal)
            if layout.infos.keys:
                row.update(layout.infos.row(self.info))
            layout.producer.send(row)

    def branch(self) -> _Pending:
        return replace(self, episode=_new_id())


class Record(Recorder[_Pending], gymnasium.Wrapper[Any, Any, Any, Any]):
    """Sends every step of `env` to a producer, which stays the caller's to flush and close.

    Args:
        env: the environment. Its spaces give the fields that neither the producer nor its stream declares.
        producer: where the steps go. Recorders may share one.
        info_keys: the keys of `info` to keep, such as "speed" or "episode/r".
    """

    def __init__(self, env: gymnasium.Env[Any, Any], producer: Producer, *, info_keys: Iterable[str] = ()) -> None:
        if isinstance(env, VectorEnv):
            raise BadArgument("this is a vector environment: record it with RecordVector")
        super().__init__(env)
        self._resets_itself = any(isinstance(layer, gymnasium.wrappers.Autoreset) for layer in _layers(env))
        self._pending = _Pending()
        self._attach(RowFields(env.observation_space, env.action_space, producer, info_keys))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        """Starts an episode. One that is under way ends as if it had been truncated."""
        self._pending.end(self._layout)
        observation, info = self._env.reset(seed=seed, options=options)
        self._begin(observation, info)
        return observation, info

    def step(
        self, action: Any, extras: Mapping[str, Any] | None = None
    ) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Steps the environment. `extras` are further fields of this step's row, such as `{"log_prob": -0.7}`."""
        pending = self._pending
        layout = self._layout
        if pending.observation is None:
            if not self._resets_itself:
                raise ResetNeeded("no episode is under way. Call reset() first")
            observation, reward, terminated, truncated, info = self._env.step(action)
            self._begin(observation, info)
            return observation, reward, terminated, truncated, info
        row = {
            "observation": pending.observation,
            "action": layout.copy_action(action),
            "reward": 0.0,
            "episode_id": pending.episode,
            "step": pending.step,
            "is_first": pending.step == 0,
            "is_last": False,
            "is_terminal": False,
        }
        if extras:
            layout.add_extras(row, extras)
        result: tuple[Any, Any, bool, bool, dict[str, Any]] = self._env.step(action)
        observation, reward, terminated, truncated, info = result
        pending.observation = None  # if the new one cannot be copied, the episode cannot go on
        pending.step += 1
        pending.observation = layout.copy_observation(observation)
        infos = layout.infos
        try:
            if infos.keys:
                before = pending.info
                pending.info = {}
                pending.info = infos.pick(info)
                if not layout.declared:
                    infos.notice(info)
                    layout.declare([before, pending.info])
                row.update(infos.row(before))
            elif not layout.declared:
                layout.declare([])
            if type(reward) is np.ndarray and reward.size == 1 and layout.scalar_reward:
                reward = reward.reshape(())
            row["reward"] = reward
            layout.producer.send(row)
            layout.sent = True
        finally:
            if terminated or truncated:
                pending.end(layout, terminal=bool(terminated))
                infos.report_missing(info)
        return result

    def close(self) -> None:
        """Ends an episode that is under way as if it had been truncated, and closes the environment."""
        try:
            self._finish()
        finally:
            self._env.close()

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        """A name that no layer has goes to the wrapped environment, since a recorder takes no new attributes."""
        if hasattr(self, name):
            return super().set_wrapper_attr(name, value, force=force)
        return bool(self._env.set_wrapper_attr(name, value, force=force))

    def _begin(self, observation: Any, info: Mapping[str, Any]) -> None:
        pending = self._pending
        layout = self._layout
        pending.episode = _new_id()
        pending.step = 0
        pending.info = {}
        pending.observation = layout.copy_observation(observation)
        if layout.infos.keys:
            layout.infos.notice(info)
            pending.info = layout.infos.pick(info)


@dataclass(slots=True)
class _PendingRows:
    """`_Pending` for each environment of a vector, as columns."""

    observations: Any  # None before the first reset
    infos: Array  # of `Values`, or None where there are none
    episodes: Array
    steps: Array
    live: Array  # False between episodes
    given: dict[str, Any]  # the last actions, rewards and extras: a final row has zeros like them

    def end(self, layout: RowFields, chosen: Array | np.bool_ = np.True_) -> None:
        cut = chosen & self.live & (self.steps > 0) & (layout.sent and self.observations is not None)
        self.live = self.live & ~chosen
        if cut.any():
            finals = _rows(self.observations, cut)
            rows = self.last_rows(finals, self.episodes[cut], self.steps[cut], np.zeros(cut.sum(), bool))
            _send(layout, rows, self.infos[cut])

    def last_rows(self, observations: Any, episodes: Array, steps: Array, terminal: Array) -> dict[str, Any]:
        count = len(steps)
        rows = {"observation": observations, **map_leaves(lambda column: _zeros(column, count), self.given)}
        rows.update(episode_id=episodes, step=steps)
        return {**rows, "is_first": np.zeros(count, bool), "is_last": np.ones(count, bool), "is_terminal": terminal}

    def branch(self) -> _PendingRows:
        return replace(copy.deepcopy(self), episodes=_new_ids(len(self.episodes)))


class RecordVector(Recorder[_PendingRows], VectorWrapper):  # type: ignore[type-arg,unused-ignore]
    """`Record` for a vector environment in any autoreset mode. Each step is one `send_batch`."""

    def __init__(self, envs: VectorEnv[Any, Any, Any], producer: Producer, *, info_keys: Iterable[str] = ()) -> None:
        if not isinstance(envs, VectorEnv):
            raise BadArgument("this is not a vector environment: record it with Record")
        super().__init__(envs)
        layout = RowFields(envs.single_observation_space, envs.single_action_space, producer, info_keys)
        count = self._count = envs.num_envs
        self._autoreset = Autoreset(envs)
        self._pending = _PendingRows(
            None, np.empty(count, object), _new_ids(count), np.zeros(count, np.int64), np.zeros(count, bool), {}
        )
        self._attach(layout)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Starts episodes, in all environments or those of `options["reset_mask"]`. Any under way are truncated."""
        pending = self._pending
        mask = (options or {}).get("reset_mask")  # the environment takes it out of the options
        observations, info = self._env.reset(seed=seed, options=options)
        fresh = self._layout.copy_observations(observations)
        chosen = self._chosen(mask, fresh)
        try:
            pending.end(self._layout, chosen)
        finally:
            if pending.observations is not None and not chosen.all():
                fresh = map_leaves(lambda new, old: np.where(chosen, new.T, old.T).T, fresh, pending.observations)
            pending.observations = fresh
            pending.infos[chosen] = None
            self._begin(chosen)
            if self._layout.infos.keys:
                self._autoreset.note_reset(info)
                self._layout.infos.notice(info)
                pending.infos[chosen] = self._layout.infos.pick_each(info, self._count)[chosen]
        return observations, info

    def _chosen(self, mask: Any, fresh: Any) -> Array:
        """The environments that were reset. A native vector may ignore the mask, which shows in its observations."""
        everything = np.ones(self._count, bool)
        if mask is None:
            return everything
        chosen = np.array(mask, bool)
        held = self._pending.observations
        if held is None or self._autoreset.obeys_reset_mask:
            return chosen
        return chosen if same_values(_rows(fresh, ~chosen), _rows(held, ~chosen)) else everything

    def step(self, actions: Any, extras: Mapping[str, Any] | None = None) -> tuple[Any, Any, Any, Any, Any]:
        """Steps the environments. `extras` are further fields, each with one value for every environment."""
        pending = self._pending
        layout = self._layout
        autoreset = self._autoreset
        if pending.observations is None:
            raise ResetNeeded("no episode is under way. Call reset() first")
        given: dict[str, Any] = {}
        if extras:
            layout.add_extras(given, extras)
            given = map_leaves(self._column, given)
        given = {"action": layout.copy_actions(actions), **given}
        result: tuple[Any, Any, Any, Any, Any] = self._env.step(actions)
        observations, rewards, terminated, truncated, info = result

        before = _PendingRows(pending.observations, pending.infos, pending.episodes, pending.steps, pending.live, given)
        pending.observations = None  # if the new ones cannot be copied, the episodes cannot go on
        pending.observations = layout.copy_observations(observations)
        given["reward"] = as_array(rewards)
        terminated = as_array(terminated).astype(bool).ravel()
        over = terminated | as_array(truncated).astype(bool).ravel()
        ended = before.live & over
        pending.infos = np.empty(self._count, object)
        pending.steps = before.steps + before.live
        pending.live = before.live & ~over
        pending.given = given
        try:
            if not autoreset.declared:
                idle = ~before.live
                autoreset.infer_mode(info, stepped_after_end=over[idle].any() or given["reward"][idle].any())
        finally:
            if autoreset.mode is not AutoresetMode.DISABLED:
                self._begin(ended if autoreset.mode is AutoresetMode.SAME_STEP else ~before.live)
        self._send_step(before, ended, terminated, info)
        return result

    def _send_step(self, before: _PendingRows, ended: Array, terminated: Array, info: VectorInfo) -> None:
        """Sends the rows of the environments that stepped, and the final rows of those that `ended`."""
        layout = self._layout
        ends = ended.nonzero()[0]
        if layout.infos.keys:
            self._pending.infos = layout.infos.pick_each(info, self._count)
        finals, final_infos = self._finals(before, ends, info) if len(ends) else (None, before.infos[:0])
        infos = before.infos[before.live]
        if not layout.declared:
            layout.infos.notice(info)
            layout.declare(filter(None, [*infos, *self._pending.infos, *final_infos]))
        if before.given["reward"].shape[1:] == (1,) and layout.scalar_reward:
            before.given["reward"] = before.given["reward"][:, 0]

        rows = {"observation": before.observations, **before.given, "episode_id": before.episodes, "step": before.steps}
        rows["is_first"] = before.steps == 0
        rows["is_last"] = rows["is_terminal"] = np.zeros(self._count, bool)
        if len(infos) < self._count:
            places = before.live.nonzero()[0]
            rows = map_leaves(lambda column: column.take(places, 0), rows)
        if len(ends):
            last = before.last_rows(finals, before.episodes[ends], before.steps[ends] + 1, terminated[ends])
            rows = map_leaves(lambda *parts: np.concatenate(parts), rows, last)
            infos = np.concatenate([infos, final_infos])
            layout.infos.report_missing(info)
        _send(layout, rows, infos)

    def close(self, **kwargs: Any) -> None:
        """Ends the episodes that are under way as if they had been truncated, and closes the environments."""
        try:
            self._finish()
        finally:
            self._env.close(**kwargs)

    def _column(self, values: Any) -> Array:
        column = as_array(values)
        if column.shape[:1] != (self._count,):
            raise SchemaError(f"extras need a value for each of {self._count} environments, got shape {column.shape}")
        return column

    def _begin(self, chosen: Array) -> None:
        if count := int(np.count_nonzero(chosen)):
            pending = self._pending
            pending.episodes = pending.episodes.copy()  # the rows of this step still need the old ids
            pending.episodes[chosen] = _new_ids(count)
            pending.steps[chosen] = 0
            pending.live[chosen] = True

    def _finals(self, before: _PendingRows, ends: Array, info: VectorInfo) -> tuple[Any, Array]:
        """The final observations of the episodes that this step ended, and their infos."""
        pending = self._pending
        autoreset = self._autoreset
        if autoreset.mode is not AutoresetMode.SAME_STEP:
            return _rows(pending.observations, ends), pending.infos[ends]
        infos = self._layout.infos
        finals, final_infos = [], []
        pending.infos[ends] = None
        for index in ends.tolist():
            final, final_info, first_info = autoreset.split(info, infos.names, index)
            finals.append(self._layout.copy_observation(final))
            final_infos.append(infos.pick(final_info))
            pending.infos[index] = infos.pick(first_info)
            if autoreset.doubts_finals:
                autoreset.check_final(_rows(before.observations, index), finals[-1], _rows(pending.observations, index))
        stacked = map_leaves(lambda *values: np.stack([as_array(value) for value in values]), *finals)
        return stacked, objects(final_infos)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._autoreset.install()


def _send(layout: RowFields, rows: dict[str, Any], infos: Array) -> None:
    if len(infos):
        if layout.infos.keys:
            rows.update(layout.infos.columns([values or {} for values in infos]))
        layout.producer.send_batch(rows)
        layout.sent = True


def _new_id() -> int:
    return int.from_bytes(os.urandom(8), "little") >> 1


def _new_ids(count: int) -> Array:
    return (np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(1)).view(np.int64)


def _rows(columns: Any, chosen: Array | int) -> Any:
    return map_leaves(lambda column: column[chosen], columns)


def _zeros(column: Array, count: int) -> Array:
    shape = (count, *column.shape[1:])
    if column.dtype == object:
        return np.full(shape, "" if column.size and isinstance(column.flat[0], str) else b"", object)
    return np.zeros(shape, column.dtype)


def _layers(env: Any) -> Iterable[Any]:
    while isinstance(env, gymnasium.Wrapper):
        yield env
        env = env.env
