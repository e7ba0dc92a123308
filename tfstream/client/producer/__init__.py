"""`Producer`: sends samples, and keeps each until it is on disk."""

from tfstream.client.producer.producer import Producer, Stats

__all__ = ["Producer", "Stats"]
