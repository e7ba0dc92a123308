"""Values that are stored as one string of bytes."""
