"""How a vector environment begins its next episodes, and what same-step autoreset puts into one `info`.

In that mode the step that ends an episode also returns the next one's first observation. Its `info` then holds the
ended episode's `final_obs` and `final_info`, the reset's own keys, and whatever the vector's wrappers have added.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tfstream.adapters.gymnasium.info_fields import VectorInfo, info_of_env
from tfstream.adapters.gymnasium.spaces import same_values
from tfstream.errors import BadArgument

_FINAL_OBSERVATION = ("final_obs", "final_observation")
_FINAL = ("final_info", *_FINAL_OBSERVATION)
_OVERWRITTEN_ENDS = 5  # this many in a row are no coincidence


class VectorAutoreset:
    """If an environment declares no `mode`, it is assumed to be next-step until a step shows otherwise."""

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        base = envs.unwrapped
        # Some versions of Gymnasium share one `metadata` among all the vectors of an environment's class.
        mode = getattr(base, "autoreset_mode", envs.metadata.get("autoreset_mode"))
        self.declared = mode is not None
        self.mode = AutoresetMode(mode or AutoresetMode.NEXT_STEP)
        self.obeys_reset_mask = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self._base = base
        self._wrapped = envs is not base
        self._reset_names: set[str] = set()
        # Counts the final observations that look overwritten. None once it is known that they are not.
        at_risk = isinstance(base, AsyncVectorEnv) and not isinstance(base.single_observation_space, Discrete)
        self._overwritten = 0 if at_risk else None
        self.install_hooks()

    def install_hooks(self) -> None:
        """Hooks `step` in the wrapped environments. Call it after unpickling too, which may have dropped the hooks."""
        if self.declared and self.mode is not AutoresetMode.SAME_STEP:
            return
        if self._wrapped:
            _NameRecorder.install(self._base)
        if isinstance(self._base, SyncVectorEnv):
            for env in self._base.envs:
                _FinalCopier.install(env)

    def note_reset(self, info: VectorInfo) -> None:
        self._reset_names.update(_names(info))

    def infer_mode(self, info: VectorInfo, *, stepped_after_end: bool) -> None:
        """For an environment that declares no mode: looks for signs that it is not next-step."""
        if not _names(info).isdisjoint(_FINAL_OBSERVATION):
            self.mode = AutoresetMode.SAME_STEP
            self.declared = True
        elif stepped_after_end:
            raise BadArgument(
                f"{self._base} gave a reward or an ending on the step after an episode's end, which should only reset "
                'it. Say how it resets, in its metadata["autoreset_mode"]'
            )

    def split(self, info: VectorInfo, names: set[str], index: int) -> tuple[Any, dict[str, Any], dict[str, Any]]:
        """For an environment that has just ended: its final observation, the info of that, and the reset's info."""
        own = info_of_env(info, [*names, *_FINAL], index, self._base.num_envs)
        found = [own[name] for name in _FINAL_OBSERVATION if name in own]
        if not found:
            raise BadArgument(
                f'{self._base} resets in the same step, but its info has no "final_obs" for environment {index}, so '
                "the episode's last transition cannot be recorded. Have it give one, or use another autoreset mode"
            )
        final_info = dict(own.get("final_info") or {})
        for name in [name for name, value in own.items() if self._is_about_the_step(name, value)]:
            final_info[name] = own.pop(name)
        return found[0], final_info, own

    def _is_about_the_step(self, name: str, value: Any) -> bool:
        """True for the final values, episode statistics, and a key that a wrapper adds to steps but not to resets."""
        if name in _FINAL or (isinstance(value, Mapping) and {"r", "l"} <= value.keys()):
            return True
        hook = vars(self._base).get("step")
        return isinstance(hook, _NameRecorder) and name not in hook.names and name not in self._reset_names

    def check_final(self, previous: Any, final: Any, following: Any) -> None:
        """Raises if final observations keep coming as copies of the next episode's first.

        The workers of an `AsyncVectorEnv` reset before they send the final observation, and no hook reaches them.
        """
        if self._overwritten is None:
            return
        if not same_values(final, following):
            self._overwritten = None
        elif not same_values(final, previous):
            self._overwritten += 1
            if self._overwritten >= _OVERWRITTEN_ENDS:
                raise BadArgument(
                    f"all {self._overwritten} final observations so far equal the next episode's first: with "
                    "same-step autoreset, AsyncVectorEnv lets reset() overwrite an observation buffer that is reused. "
                    "Have the environment return copies, or use next-step autoreset"
                )


class _StepHook:
    """Replaces the `step` method of one environment."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self._replaced = vars(env).get("step")  # a bound method of the class's own would not survive pickling

    @classmethod
    def install(cls, env: Any) -> None:
        if not isinstance(vars(env).get("step"), cls):
            vars(env)["step"] = cls(env)  # a Record would refuse the assignment

    def _step(self, action: Any) -> Any:
        return self._replaced(action) if self._replaced else type(self._env).step(self._env, action)


class _FinalCopier(_StepHook):
    """Copies an episode's last step. Gymnasium resets right after it, which overwrites a reused buffer."""

    def __call__(self, action: Any) -> Any:
        result = self._step(action)
        return copy.deepcopy(result) if result[2] or result[3] else result


class _NameRecorder(_StepHook):
    """Notes the keys of a vector's last `info`, before its wrappers add theirs."""

    names: set[str]

    def __call__(self, actions: Any) -> Any:
        result = self._step(actions)
        self.names = _names(result[4])
        return result


def _names(info: VectorInfo) -> set[str]:
    return set(info) if isinstance(info, Mapping) else {name for own in info for name in own}
