"""What a saved model remembers of its buffer, so that a restarted run finds the same stream or is told that it is gone.

SB3 saves a model's attributes but not its buffer, and makes a new buffer from `replay_buffer_kwargs` when it loads one.
It gives a buffer only a copy of those, so the model is looked up on the call stack.
"""

from __future__ import annotations

import inspect
from typing import Any

from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from tfstream.errors import StorageError
from tfstream.store.state import StreamState


class Bookmark:
    """The identity of a buffer's stream, and how far it has been seen. It is saved with the model, as plain data."""

    def __init__(self, buffer: object, stream: str, paths: dict[str, Any]) -> None:
        """Call it from the buffer's constructor. The absolute `paths` replace those in `replay_buffer_kwargs`."""
        self._seen: dict[str, Any] = {"stream": stream}
        if (model := _model_making(buffer)) is None:
            return
        given = model.replay_buffer_kwargs  # the user's own dict, so it is not changed
        model.replay_buffer_kwargs = {**given, **{name: path for name, path in paths.items() if given.get(name)}}
        saved = getattr(model, "tfstream_bookmark", {})
        if saved.get("stream") == stream:
            self._seen.update(saved)
        model.tfstream_bookmark = self._seen

    def advance(self, state: StreamState | None, where: str) -> None:
        """Raises unless `state` is of the stream that was seen, with all of the rows that were seen."""
        seen = self._seen
        if "identity" not in seen:
            problem = None
        elif state is None:
            problem = "is not there"
        elif state.identity.hex() != seen["identity"]:
            problem = "is another stream of that name"
        else:
            problem = f"has {state.end} rows of at least {seen['end']}" if state.end < seen["end"] else None
        if problem:
            raise StorageError(
                f"this model's replay buffer is lost: {where} {problem}. Load the model with "
                "replay_buffer_kwargs= that say where the stream is, or that name a new stream for an empty buffer"
            )
        if state is not None:
            seen.update(identity=state.identity.hex(), end=state.end)


def _model_making(buffer: object) -> Any:
    """The model whose `_setup_model` is constructing this buffer, if any."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_setup_model":
        frame = frame.f_back
    model = frame.f_locals.get("self") if frame else None
    return model if isinstance(model, OffPolicyAlgorithm) and model.replay_buffer_class is type(buffer) else None
