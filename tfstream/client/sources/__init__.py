"""Opens sources, and reads one stream name at one or many of them."""
