"""What datasets are written as."""
