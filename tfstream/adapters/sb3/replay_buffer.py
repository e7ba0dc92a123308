"""`ReplayBuffer`: SB3's interface, and its shapes, dtypes and scales. It draws many batches at once."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.preprocessing import get_action_dim, get_obs_shape
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from tfstream import limits
from tfstream.adapters.gymnasium.row_fields import RowFields
from tfstream.adapters.gymnasium.spaces import fields_of_spaces, map_leaves
from tfstream.adapters.sb3.episode_writer import EpisodeWriter, flush_writers
from tfstream.adapters.sb3.extent import Extent
from tfstream.adapters.sb3.saved_model import Bookmark
from tfstream.client.arguments import absolute, integer, number
from tfstream.client.producer.producer import Producer
from tfstream.client.replay.replay import Replay
from tfstream.client.returns import n_step_returns
from tfstream.client.sources.source_set import SourceSet
from tfstream.errors import BadArgument, SchemaError
from tfstream.schema.batch import Array, Batch
from tfstream.schema.schema import Schema
from tfstream.tfrecord.discovery.paths import PathLike
from tfstream.wire.sockets import is_address

# A draw and the flush before it cost more than a small network's gradient step, so each serves many batches.
_DRAWS_AHEAD = 2048
_BYTES_AHEAD = 4 * limits.MIB
_UNSEEN_SHARE = 1 / 32  # draws are made again once the steps that they could not include are this share of the buffer
_EMPTY_DRAWS = 100  # this many in a row show that there is no transition
_FIRST_CONTACT_SECONDS = 30.0  # as a producer's

_FIELDS = ["observation", "action", "reward", "episode_id", "step", "is_last", "is_terminal"]


class ReplayBuffer(buffers.ReplayBuffer):
    """A `replay_buffer_class` that holds the newest `buffer_size` transitions of a stream, whoever sent them.

    A pickle holds the arguments and the stream's identity. The keyword arguments come from `replay_buffer_kwargs`:

    Args:
        target: a root, or a daemon's ingest address.
        stream: the stream's name. It is created on first use.
        source: the daemon's reader address. A root needs none.
        n_steps: the length of n-step returns. SB3 does not pass on the model's own `n_steps`.
        gamma: the model's discount, for `n_steps` above 1.
        schema: fields that replace those of the spaces, such as an observation with an encoding.
        keys: the client's key file, if the daemon asks for one.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        target: PathLike,
        stream: str,
        source: PathLike | None = None,
        n_steps: int = 1,
        gamma: float | None = None,
        schema: Mapping[str, Any] | None = None,
        keys: PathLike | None = None,
    ) -> None:
        if optimize_memory_usage:
            raise BadArgument("leave out optimize_memory_usage: the stream already stores each observation once")
        if source is None and is_address(target):
            raise BadArgument(f"target={target!r} is a daemon: add its reader address as source=")
        self.n_steps = integer("n_steps", n_steps, 1, limits.WINDOW_STEPS - 1)
        if self.n_steps > 1 and gamma is None:
            raise BadArgument(f"n_steps={n_steps} needs the model's gamma too: add it to replay_buffer_kwargs")
        self.gamma = 1.0 if gamma is None else number("gamma", gamma)

        # The attributes of SB3's buffer. Its constructor would allocate the whole buffer in memory.
        self.buffer_size = max(buffer_size // n_envs, 1)
        self.observation_space = observation_space
        self.action_space = action_space
        self.obs_shape = get_obs_shape(observation_space)  # type: ignore[assignment]
        self.action_dim = get_action_dim(action_space)
        self.device = get_device(device)
        self.n_envs = n_envs
        self.optimize_memory_usage = False
        self.handle_timeout_termination = handle_timeout_termination

        self._target = absolute(target)
        self._source = absolute(source or target)
        self._stream = stream
        self._schema = schema
        self._keys = keys and absolute(keys)
        self._middle, self._radius = _action_scale(action_space)
        self._bookmark = Bookmark(self, stream, {"target": self._target, "source": self._source, "keys": self._keys})
        vars(self).update(_unopened())

    _checked: bool  # whether a step that went to the target has shown up at the source
    _writer: EpisodeWriter | None
    _extent: Extent | None
    _replay: Replay | None
    _ahead: dict[str, Any]  # transitions that are drawn and not yet given, as columns
    _uncounted: int  # transitions that were added since `_extent` was brought up to date
    _unseen: int  # and since the last draw

    def __getstate__(self) -> dict[str, Any]:
        """So `save_replay_buffer` returns once every step is on disk."""
        self.flush()
        return {**vars(self), **_unopened()}

    def add(  # type: ignore[override,unused-ignore]
        self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: Sequence[Mapping[str, Any]]
    ) -> None:
        """Stores one step of each environment."""
        step = obs, next_obs, action, reward, done, infos
        if self._checked:
            self._store(*step)
            return
        extent = self._count()
        start = extent.end
        self._check_spaces(extent)
        try:
            self._store(*step)
        except SchemaError as error:
            if not len(extent.schema):
                raise
            raise _misfit(extent, str(error)) from None
        self.flush()
        assert self._writer is not None
        if self._source != self._target and not extent.shows(self._writer.last_episode, start):
            raise BadArgument(
                f"source={self._source!r} does not show the steps that go to the stream {self._stream} at "
                f"target={self._target!r}. Give the two addresses of one daemon, or a root as target and no source"
            )
        self._count()  # so that a model which is saved from here on knows its stream
        self._checked = True

    def _store(
        self, obs: Any, next_obs: Any, action: Array, reward: Array, done: Array, infos: Sequence[Mapping[str, Any]]
    ) -> None:
        if self._writer is None:
            producer = Producer(self._target, self._stream, schema=self._schema, keys=self._keys)
            fields = RowFields(self.observation_space, self.action_space, producer)
            self._writer = EpisodeWriter(fields, self.n_envs, (self._target, self._stream))
            weakref.finalize(self, self._writer.end_all)
        actions = np.reshape(action, (self.n_envs, *(self.action_space.shape or ())))
        if self._radius is not None:
            actions = self._middle + self._radius * actions
        observations = _per_env(obs, self.observation_space, self.n_envs)
        following = _per_env(next_obs, self.observation_space, self.n_envs)
        rewards = np.ravel(reward).tolist()
        self._uncounted += self.n_envs
        self._unseen += self.n_envs
        for env, over in enumerate(np.ravel(done).tolist()):
            self._writer.step(env, observations[env], actions[env], rewards[env], following[env])
            if over:
                truncated = self.handle_timeout_termination and infos[env].get("TimeLimit.truncated", False)
                self._writer.end(env, terminal=not truncated)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """Draws transitions uniformly, with replacement. `env` normalizes their observations and rewards."""
        drawn = self._take(batch_size)
        rewards = self._normalize_reward(drawn["rewards"], env)
        discounts = None
        if self.n_steps > 1:
            powers = self.gamma ** np.arange(self.n_steps + 1, dtype=np.float32)
            counted = np.arange(self.n_steps) < drawn["steps"]
            rewards = (rewards * powers[:-1] * counted).sum(axis=1, keepdims=True)
            discounts = self.to_torch(powers[drawn["steps"]])
        samples = DictReplayBufferSamples if isinstance(self.observation_space, spaces.Dict) else ReplayBufferSamples
        return samples(
            observations=map_leaves(self._tensor, self._normalize_obs(drawn["observations"], env)),
            actions=self._tensor(drawn["actions"]),
            next_observations=map_leaves(self._tensor, self._normalize_obs(drawn["next_observations"], env)),
            dones=self._tensor(drawn["dones"]),
            rewards=self._tensor(rewards),
            discounts=discounts,
        )

    def size(self) -> int:
        """The transitions in the buffer, for each environment."""
        return min(self._counted()[1] // self.n_envs, self.buffer_size)

    @property
    def pos(self) -> int:  # type: ignore[override]
        return self._counted()[0] // self.n_envs % self.buffer_size

    @property
    def full(self) -> bool:  # type: ignore[override]
        return self.size() == self.buffer_size

    def reset(self) -> NoReturn:
        raise BadArgument(f"reset() cannot empty the stream {self._stream}. For an empty buffer, use another stream")

    def flush(self) -> None:
        """Returns once every step so far is on disk."""
        if self._writer is not None:
            self._writer.flush()

    def close(self) -> None:
        """Ends running episodes as truncated, flushes, and frees the stream. A later call opens it again."""
        parts = [self._writer, self._extent, self._replay]
        vars(self).update(_unopened())
        for part in filter(None, parts):
            part.close()

    def _tensor(self, column: Array) -> Any:
        return self.to_torch(column, copy=False)  # no draw is given twice, so nothing else uses its memory

    def _counted(self) -> tuple[int, int]:
        """The transitions that were ever stored, and those in the buffer. Cheap after `add`, as callbacks ask often."""
        extent = self._extent if self._extent is not None and self._uncounted else self._count()
        return extent.stored + self._uncounted, extent.held + self._uncounted

    def _count(self) -> Extent:
        if self._extent is None:
            flush_writers((self._target, self._stream))
            sources = SourceSet(self._source, self._stream, None, self._keys, patience=_FIRST_CONTACT_SECONDS)
            self._extent = Extent(sources, self.buffer_size * self.n_envs, self._bookmark)
        if self._uncounted:
            self.flush()  # so that a seed gives the same draws, however fast the disk is
            self._uncounted = 0
        self._extent.follow()
        return self._extent

    def _take(self, count: int) -> dict[str, Any]:
        fresh = self._extent is not None and self._unseen <= _UNSEEN_SHARE * self._extent.held
        parts = [self._ahead] if self._ahead and fresh else []
        ready = sum(len(part["dones"]) for part in parts)
        while not parts or ready < count:
            parts.append(self._draw())
            ready += len(parts[-1]["dones"])
        drawn = parts[0] if len(parts) == 1 else map_leaves(lambda *columns: np.concatenate(columns), *parts)
        self._ahead = map_leaves(lambda column: column[count:], drawn)
        taken: dict[str, Any] = map_leaves(lambda column: column[:count], drawn)
        return taken

    def _draw(self) -> dict[str, Any]:
        """At least one transition, from the stream as it is now."""
        extent = self._count()
        self._unseen = 0
        for _ in range(_EMPTY_DRAWS if extent.held else 0):
            if self._replay is None:
                self._replay = self._open_replay(extent)
            self._replay.capacity = extent.capacity
            transitions = self._transitions(self._replay.sample())
            if len(transitions["dones"]):
                return transitions
        raise BadArgument(
            f"{extent.sources} has no transition to sample yet. Add steps first, or raise learning_starts"
        )

    def _check_spaces(self, extent: Extent) -> Schema:
        """Returns the fields of the spaces, which a stream that exists must have."""
        wanted = Schema.of(fields_of_spaces(self.observation_space, self.action_space))
        for key, field in wanted.fields.items() if len(extent.schema) else ():
            found = extent.schema.fields.get(key)
            if found is None or found.shape != field.shape:
                has = "no such field" if found is None else found.shape
                raise _misfit(extent, f"{key}: its spaces need the shape {field.shape}, but the stream has {has}")
        return wanted

    def _open_replay(self, extent: Extent) -> Replay:
        wanted = self._check_spaces(extent)
        row_bytes = sum(
            field.dtype.itemsize * math.prod(n or 1 for n in field.shape) for field in wanted.fields.values()
        )
        return Replay(
            self._source,
            self._stream,
            batch_size=min(_DRAWS_AHEAD, 1 + _BYTES_AHEAD // (row_bytes * (self.n_steps + 1))),
            window=self.n_steps + 1,
            pad=True,
            capacity=extent.capacity,
            fields=_FIELDS,
            seed=int(np.random.randint(2**31)),  # SB3 seeds this generator, and its own buffer draws from it
            keys=self._keys,
        )

    def _transitions(self, windows: Batch) -> dict[str, Any]:
        """The columns of SB3's samples, with a reward for each step. A window with only one row is left out."""
        if self._writer is not None:
            self._writer.extend(windows)
        _, continues, steps = n_step_returns(windows, 1.0)
        rows = np.flatnonzero(steps)
        steps = steps[rows]
        actions = windows["action"][rows, 0]
        if self._radius is not None:
            actions = (actions - self._middle) / self._radius
        return {
            "observations": _observations(windows["observation"], self.observation_space, rows, 0),
            "actions": actions.reshape(-1, self.action_dim).astype(self._maybe_cast_dtype(self.action_space.dtype)),
            "next_observations": _observations(windows["observation"], self.observation_space, rows, steps),
            "dones": (continues[rows, None] == 0).astype(np.float32),
            "rewards": windows["reward"][rows, :-1].astype(np.float32),
            "steps": steps[:, None],
        }


def _unopened() -> dict[str, Any]:
    parts = {"_writer": None, "_extent": None, "_replay": None}
    return {**parts, "_checked": False, "_ahead": {}, "_uncounted": 0, "_unseen": 0}


def _misfit(extent: Extent, problem: str) -> SchemaError:
    return SchemaError(
        f"{extent.sources} does not fit this model. {problem}. Name a new stream in replay_buffer_kwargs"
    )


def _action_scale(space: Any) -> tuple[Any, Any]:
    """The middle and radius of continuous actions, which SB3 scales to -1..1. A stream holds them unscaled."""
    if not (isinstance(space, spaces.Box) and space.dtype.kind == "f" and space.is_bounded()):
        return None, None
    radius = space.high / 2 - space.low / 2
    return space.high / 2 + space.low / 2, np.where(radius > 0, radius, 1)


def _per_env(values: Any, space: Any, count: int) -> Sequence[Any]:
    """A copy of each environment's observation."""
    if isinstance(space, spaces.Dict):
        columns = [_per_env(values[key], inner, count) for key, inner in space.spaces.items()]
        return [dict(zip(space.spaces, own, strict=True)) for own in zip(*columns, strict=True)]
    return list(np.array(values, space.dtype).reshape(count, *space.shape))


def _observations(windows: Any, space: Any, rows: Array, steps: Array | int) -> Any:
    """One observation from each of these windows, with SB3's shape and dtype."""
    if isinstance(space, spaces.Dict):
        return {key: _observations(windows[key], inner, rows, steps) for key, inner in space.spaces.items()}
    return windows[rows, steps].astype(space.dtype, copy=False).reshape(len(rows), *get_obs_shape(space))
