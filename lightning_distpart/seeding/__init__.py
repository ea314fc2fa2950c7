"""Seeding the global generators, and those that a dataset owns, for each sample."""
