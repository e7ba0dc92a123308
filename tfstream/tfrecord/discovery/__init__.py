"""Which files a caller means."""
