"""Sending without pyzmq's helper thread, which frees the messages that ZeroMQ has sent with no copy.

That thread starts under a lock, so a signal handler cannot rely on it. And pyzmq's exit hook stops it for good.
"""

from __future__ import annotations

from typing import Any

import zmq
import zmq.utils.garbage  # registers that exit hook, so that it runs after the hook of any module that imports this one


def copied(message: bytes) -> Any:
    """What `Connection.send` takes in place of `message`."""
    return zmq.Frame(message, copy=True)
