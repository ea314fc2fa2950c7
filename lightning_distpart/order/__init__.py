"""Orders as pure functions of (seed, epoch, position). NumPy alone.

Checkpoints store positions in these orders, so no output of this folder may ever change.
"""
