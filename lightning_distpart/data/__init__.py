"""Questions about users' datasets, samples and batches. Nothing here knows of ranks, workers or sources."""

from typing import Any

Sample = Any
"""Whatever the user's dataset or stream gives."""
