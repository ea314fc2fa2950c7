"""What one rank can see of one loader: what it says of itself, probes of its dataset, and what it delivers.

`records` holds the plain values that come of it. Nothing here talks to other ranks or judges.
"""
