"""Streams in an object store."""
