"""`RecordVector`: one batch of rows for each step of a vector environment. No row joins two episodes."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from gymnasium.error import ResetNeeded
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from tfstream.adapters.gymnasium.autoreset import VectorAutoreset
from tfstream.adapters.gymnasium.info_fields import VectorInfo
from tfstream.adapters.gymnasium.recorder import Recorder
from tfstream.adapters.gymnasium.row_fields import RowFields
from tfstream.adapters.gymnasium.spaces import is_ragged, map_leaves, same_values
from tfstream.client.producer import Producer
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.arrays import as_array, objects
from tfstream.schema.batch import Array


@dataclass(slots=True)
class _PendingRows:
    """The observations that wait for their actions, with one item of each column for each environment."""

    observations: Any  # None before the first reset
    infos: Array  # of `InfoValues`, or None where there are none
    episodes: Array
    steps: Array
    in_episode: Array
    transition: dict[str, Any]  # the last actions, rewards and extras; a final row has zeros of their shapes
    env_ids: Array
    env_steps: Array  # of the next rows. Counted only for unrolls, and before a row can be refused

    def end(self, fields: RowFields, chosen: Array | np.bool_ = np.True_) -> None:
        truncated = chosen & self.in_episode & (self.steps > 0) & (fields.sent and self.observations is not None)
        self.in_episode = self.in_episode & ~chosen
        if truncated.any():
            finals = _rows(self.observations, truncated)
            terminal = np.zeros(truncated.sum(), bool)
            rows = self.final_rows(fields, truncated, finals, terminal, ahead=0)
            self.env_steps = self.env_steps + truncated
            _send(fields, rows, self.infos[truncated])

    def final_rows(
        self, fields: RowFields, chosen: Array, observations: Any, terminal: Array, ahead: int
    ) -> dict[str, Any]:
        """The final rows of the `chosen` environments, which come `ahead` rows after the pending ones."""
        count = len(terminal)
        rows = {"observation": observations, **map_leaves(lambda column: _zeros(column, count), self.transition)}
        rows.update(episode_id=self.episodes[chosen], step=self.steps[chosen] + ahead)
        if fields.carry:
            rows.update(_rows(fields.carried(self.transition), chosen))
        if fields.unrolls:
            rows.update(env_id=self.env_ids[chosen], env_step=self.env_steps[chosen] + ahead)
        return {**rows, "is_first": np.zeros(count, bool), "is_last": np.ones(count, bool), "is_terminal": terminal}

    def with_new_ids(self) -> _PendingRows:
        count = len(self.episodes)
        return replace(
            copy.deepcopy(self), episodes=_new_ids(count), env_ids=_new_ids(count), env_steps=np.zeros(count, np.int64)
        )


class RecordVector(Recorder, VectorWrapper):  # type: ignore[type-arg,unused-ignore]
    """`Record` for a vector environment in any autoreset mode. Each step is one `send_batch`."""

    def __init__(
        self,
        envs: VectorEnv[Any, Any, Any],
        producer: Producer,
        *,
        info_keys: Iterable[str] = (),
        unrolls: bool = False,
        carry: Iterable[str] = (),
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise BadArgument("this is not a vector environment: record it with Record")
        super().__init__(envs)
        fields = RowFields(envs.single_observation_space, envs.single_action_space, producer, info_keys, unrolls, carry)
        count = self._count = envs.num_envs
        self._autoreset = VectorAutoreset(envs)
        self._pending = _PendingRows(
            observations=None,
            infos=np.empty(count, object),
            episodes=_new_ids(count),
            steps=np.zeros(count, np.int64),
            in_episode=np.zeros(count, bool),
            transition={},
            env_ids=_new_ids(count),
            env_steps=np.zeros(count, np.int64),
        )
        self._attach(fields)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Starts episodes, in all environments or those of `options["reset_mask"]`. Any under way are truncated."""
        pending = self._pending
        mask = (options or {}).get("reset_mask")  # read first: the environment pops it from the options
        observations, info = self._env.reset(seed=seed, options=options)
        fresh = self._fields.copy_observations(observations)
        chosen = self._reset_envs(mask, fresh)
        try:
            pending.end(self._fields, chosen)
        finally:
            if pending.observations is not None and not chosen.all():
                fresh = map_leaves(lambda new, old: np.where(chosen, new.T, old.T).T, fresh, pending.observations)
            pending.observations = fresh
            pending.infos[chosen] = None
            self._begin(chosen)
            if self._fields.infos.keys:
                self._autoreset.note_reset(info)
                self._fields.infos.note_keys(info)
                pending.infos[chosen] = self._fields.infos.copy_chosen_per_env(info, self._count)[chosen]
        return observations, info

    def _reset_envs(self, mask: Any, fresh: Any) -> Array:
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
        fields = self._fields
        autoreset = self._autoreset
        if pending.observations is None:
            raise ResetNeeded("no episode is under way. Call reset() first")
        transition: dict[str, Any] = {}
        if extras:
            fields.add_extras(transition, extras)
            transition = map_leaves(self._column, transition)
        if fields.carry:
            fields.carried(transition)  # refuses an unknown name before the environments step
        transition = {"action": fields.copy_actions(actions), **transition}
        result: tuple[Any, Any, Any, Any, Any] = self._env.step(actions)
        observations, rewards, terminated, truncated, info = result

        before = _PendingRows(
            pending.observations,
            pending.infos,
            pending.episodes,
            pending.steps,
            pending.in_episode,
            transition,
            pending.env_ids,
            pending.env_steps,
        )
        if fields.unrolls:
            pending.env_steps = before.env_steps + before.in_episode
        pending.observations = None  # ends the episodes if the step's values cannot be copied
        transition["reward"] = as_array(rewards)
        terminated = as_array(terminated).astype(bool).ravel()
        over = terminated | as_array(truncated).astype(bool).ravel()
        pending.observations = fields.copy_observations(observations)
        ended = before.in_episode & over
        if fields.unrolls:
            pending.env_steps += ended
        pending.infos = np.empty(self._count, object)
        pending.steps = before.steps + before.in_episode
        pending.in_episode = before.in_episode & ~over
        pending.transition = transition
        try:
            if not autoreset.declared:
                idle = ~before.in_episode
                autoreset.infer_mode(info, stepped_after_end=over[idle].any() or transition["reward"][idle].any())
        finally:
            if autoreset.mode is not AutoresetMode.DISABLED:
                self._begin(ended if autoreset.mode is AutoresetMode.SAME_STEP else ~before.in_episode)
        self._send_step(before, ended, terminated, info)
        return result

    def _send_step(self, before: _PendingRows, ended: Array, terminated: Array, info: VectorInfo) -> None:
        """Sends the rows of the environments that stepped, and the final rows of those that `ended`."""
        fields = self._fields
        ends = ended.nonzero()[0]
        if fields.infos.keys:
            self._pending.infos = fields.infos.copy_chosen_per_env(info, self._count)
        finals, final_infos = self._final_observations(before, ends, info) if len(ends) else (None, before.infos[:0])
        infos = before.infos[before.in_episode]
        if not fields.declared:
            fields.infos.note_keys(info)
            fields.declare(filter(None, [*infos, *self._pending.infos, *final_infos]))
        if before.transition["reward"].shape[1:] == (1,) and fields.scalar_reward:
            before.transition["reward"] = before.transition["reward"][:, 0]

        rows = {"observation": before.observations, **before.transition}
        rows.update(episode_id=before.episodes, step=before.steps, is_first=before.steps == 0)
        rows["is_last"] = rows["is_terminal"] = np.zeros(self._count, bool)
        if fields.unrolls:
            rows.update(env_id=before.env_ids, env_step=before.env_steps)
        if len(infos) < self._count:
            places = before.in_episode.nonzero()[0]
            rows = map_leaves(lambda column: column.take(places, 0), rows)
        if len(ends):
            last = before.final_rows(fields, ends, finals, terminated[ends], ahead=1)
            rows = map_leaves(lambda *parts: np.concatenate(parts), rows, last)
            infos = np.concatenate([infos, final_infos])
            fields.infos.report_missing(info)
        _send(fields, rows, infos)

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
            pending.in_episode[chosen] = True

    def _final_observations(self, before: _PendingRows, ends: Array, info: VectorInfo) -> tuple[Any, Array]:
        """The final observations of the episodes that this step ended, and their infos."""
        pending = self._pending
        autoreset = self._autoreset
        if autoreset.mode is not AutoresetMode.SAME_STEP:
            return _rows(pending.observations, ends), pending.infos[ends]
        infos = self._fields.infos
        finals = []
        final_infos = []
        pending.infos[ends] = None
        for index in ends.tolist():
            final, final_info, first_info = autoreset.split(info, infos.names, index)
            finals.append(self._fields.copy_observation(final))
            final_infos.append(infos.copy_chosen(final_info))
            pending.infos[index] = infos.copy_chosen(first_info)
            autoreset.check_final(_rows(before.observations, index), finals[-1], _rows(pending.observations, index))
        stacked = map_leaves(_stacked_like, pending.observations, *finals)
        return stacked, objects(final_infos)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._autoreset.install_hooks()


def _send(fields: RowFields, rows: dict[str, Any], infos: Array) -> None:
    if len(infos):
        if fields.infos.keys:
            rows.update(fields.infos.columns([values or {} for values in infos]))
        try:
            fields.producer.send_batch(rows)
        except SchemaError as error:
            raise fields.explained(error) from None
        fields.sent = True


def _new_ids(count: int) -> Array:
    return (np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(1)).view(np.int64)


def _rows(columns: Any, chosen: Array | int) -> Any:
    return map_leaves(lambda column: column[chosen], columns)


def _stacked_like(column: Array, *values: Any) -> Array:
    arrays = list(map(as_array, values))
    return objects(arrays) if is_ragged(column) else np.stack(arrays)


def _zeros(column: Array, count: int) -> Array:
    if is_ragged(column):
        return objects([column[0][:0]] * count)
    shape = (count, *column.shape[1:])
    if column.dtype == object:
        return np.full(shape, "" if column.size and isinstance(column.flat[0], str) else b"", object)
    return np.zeros(shape, column.dtype)
