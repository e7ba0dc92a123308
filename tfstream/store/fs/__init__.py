"""What the store asks of the file system."""
