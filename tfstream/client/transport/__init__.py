"""Links from a client to a daemon or a root."""
