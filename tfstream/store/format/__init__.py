"""The files of a stream, as bytes."""
