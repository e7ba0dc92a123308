"""`Replay`: random batches from a growing stream."""
