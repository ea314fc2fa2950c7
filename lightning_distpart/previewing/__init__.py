"""What every rank would get, worked out in one process."""
