"""Sources that stand for a user's own sampler or DataLoader."""
