"""Appending to streams."""
