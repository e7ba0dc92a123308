"""n-step returns from windows of steps. Only termination stops the bootstrap; truncation just shortens the sum."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from tfstream.client.arguments import number
from tfstream.errors import BadArgument
from tfstream.schema.arrays import as_array
from tfstream.schema.batch import Array

__all__ = ["Returns", "n_step_returns"]


class Returns(NamedTuple):
    """The target of window i is `returns[i] + discounts[i] * value(observation[i, steps[i]])`."""

    returns: Array
    discounts: Array
    steps: Array


def n_step_returns(
    batch: Mapping[str, Any], gamma: float, *, mask: Any = None, last_reward: bool | None = None
) -> Returns:
    """The discounted rewards of each window of a `Replay(window=n + 1, pad=True)`.

    In windows by field, `reward` and `is_terminal` need the steps `range(n + 1)`.

    A window with `steps == 0` has no transition: leave it out of the loss.

    Args:
        batch: windows with `reward` and `is_terminal`, and `is_last` if the stream has it.
        gamma: the discount of one step.
        mask: by default `batch.mask`. Give it where the columns were put into another dict, which has none.
        last_reward: whether the reward on an episode's last row counts. True is for `(s, a, r, done)` rows. False is
            for a last row that holds only the final observation. By default the field `has_action` decides, which
            `tfstream convert` writes. Without either, a reward there other than 0 is refused.
    """
    if number("gamma", gamma) > 1:
        raise BadArgument(f"gamma must be between 0 and 1, got {gamma}")
    if not isinstance(last_reward, bool | np.bool_ | None):
        raise BadArgument(f"last_reward must be True or False, got {last_reward!r:.80}")
    if not {"reward", "is_terminal"} <= batch.keys():
        raise BadArgument(f"n-step returns need reward and is_terminal. The batch has {', '.join(batch):.400}")
    mask = getattr(batch, "mask", None) if mask is None else mask
    unpadded = getattr(batch, "_unpadded", False)
    if isinstance(mask, Mapping):
        batch, mask = _from_current_step(batch, mask)
    reward = as_array(batch["reward"])
    terminal = _flags(batch["is_terminal"])
    if terminal.ndim != 2 or terminal.shape[1] < 2 or reward.shape[:2] != terminal.shape:
        raise BadArgument(
            f"n-step returns need windows of n + 1 steps, got reward {reward.shape} and is_terminal {terminal.shape}. "
            "Draw them with Replay(..., window=n + 1, pad=True)"
        )
    count, length = terminal.shape
    places = np.arange(length)
    sizes = _real_steps(mask, terminal.shape)
    real = places < sizes[:, None]
    last = real & terminal
    if "is_last" in batch and (marked := _flags(batch["is_last"])).shape == last.shape:
        last |= real & marked
    counts = last & bool(last_reward)  # the last rows whose reward counts
    if last_reward is None:
        if "has_action" in batch and (acted := _flags(batch["has_action"])).shape == last.shape:
            counts = last & acted
        _refuse_last_rewards(reward, last & ~counts)

    # Each window is used up to its episode's last row, or else up to its last real one.
    steps = np.where(last.any(axis=1), last.argmax(axis=1), sizes - 1)
    terminated = terminal[np.arange(count), steps]
    if last_reward or counts.any():
        if unpadded:
            raise BadArgument(
                "last_reward=True needs Replay(..., pad=True), as does a last row with has_action. Without padding, "
                "an episode's last row is only ever the end of a window, which gives the observation to bootstrap "
                "from, so its reward would never count"
            )
        # A terminal row is one more transition. At the window's end it is past the n steps, and its state has a value.
        acts = counts[np.arange(count), steps]
        terminated &= ~acts | (steps < length - 1)
        steps += terminated & acts
    powers = float(gamma) ** places
    counted = (places < steps[:, None]).reshape(terminal.shape + (1,) * (reward.ndim - 2))
    returns = np.einsum("bk...,k->b...", np.where(counted, reward, 0).astype(np.float64), powers)
    discounts = np.where(terminated, 0.0, powers[steps])
    dtype = np.float64 if reward.dtype == np.float64 else np.float32
    return Returns(returns.astype(dtype), discounts.astype(dtype), steps)


def _from_current_step(batch: Mapping[str, Any], masks: Mapping[str, Any]) -> tuple[dict[str, Array], Array]:
    """The columns and the mask of windows by field, cut to the steps 0 to n."""
    known = getattr(batch, "_steps", None)  # a plain dict has none: its windows must begin at the current step
    steps = {
        key: list(range(as_array(masks[key]).shape[1])) if known is None else known[key]
        for key in ("reward", "is_terminal", "is_last")
        if key in masks
    }
    wanted = range(max(steps.get("is_terminal", [0])) + 1)
    if len(wanted) < 2 or any(set(wanted) - set(steps.get(key, ())) for key in ("reward", "is_terminal")):
        raise BadArgument(
            "n-step returns need reward and is_terminal at the current step and the n after it. "
            "Add them to the window: {..., 'reward': range(n + 1), 'is_terminal': range(n + 1)}"
        )
    places = {key: list(map(own.index, wanted)) for key, own in steps.items() if set(wanted) <= set(own)}
    columns = {key: as_array(batch[key])[:, own] for key, own in places.items()}
    return columns, as_array(masks["is_terminal"])[:, places["is_terminal"]]


def _flags(column: Any) -> Array:
    flags = as_array(column).astype(bool)
    return flags[..., 0] if flags.shape[2:] == (1,) else flags


def _refuse_last_rewards(reward: Array, last: Array) -> None:
    """Raises if any episode's last row has a reward, at any place in a window, so that no such reward is dropped."""
    rewards = reward[last]
    if np.count_nonzero(rewards):
        raise BadArgument(
            f"an episode's last row has the reward {rewards[rewards != 0][0]}. Say whether it counts: add "
            "last_reward=True if each row is a transition (s, a, r, done), or last_reward=False if the last row holds "
            "only the final observation"
        )


def _real_steps(mask: Any, shape: tuple[int, ...]) -> Array:
    if mask is None:
        raise BadArgument(
            "this batch has no mask, so padding cannot be told from real steps. A dict that is made from a batch "
            "loses it. Give the Replay's own batch, or add mask=batch.mask; with no padding, a mask of ones"
        )
    real = as_array(mask).astype(bool)
    if real.shape != shape:
        raise BadArgument(f"the mask has the shape {real.shape}, but the windows have {shape}")
    if not real[:, 0].all() or (real[:, 1:] > real[:, :-1]).any():
        raise BadArgument("each row of the mask must be True for a window's real steps, and False only after them")
    counts: Array = real.sum(axis=1, dtype=np.int64)
    return counts
