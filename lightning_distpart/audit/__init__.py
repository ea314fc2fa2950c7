"""Fingerprints, checks as pure functions of what the ranks observed, and the report."""
