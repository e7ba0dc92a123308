"""Passes over files, for loaders."""
