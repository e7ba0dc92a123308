"""`state_message`, for the daemon's answers to readers."""

from tfstream.wire.ingest_server import state_message

__all__ = ["state_message"]
