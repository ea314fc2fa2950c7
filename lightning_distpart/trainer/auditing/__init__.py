"""The audit callback, and what it does across ranks."""
