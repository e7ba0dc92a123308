"""What `tfstream inspect` shows."""
