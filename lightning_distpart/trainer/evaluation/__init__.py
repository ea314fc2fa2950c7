"""Keeping logged values exact, and collectives safe, when evaluation shards are not padded."""
