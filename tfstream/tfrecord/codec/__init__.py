"""Records and Examples, as bytes."""
