"""What every rank would get, worked out in one process.

`result` has `preview` and what it returns. `runs` goes through the epochs, directly or by a `simulation` of the real
plans, and `counting` adds up their batches.
"""
