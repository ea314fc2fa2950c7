"""The audit callback, and how it attaches to a Trainer's loaders and steps."""
