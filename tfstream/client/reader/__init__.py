"""`Reader`: each sample once, from a position that can be saved."""
