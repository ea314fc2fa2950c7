"""PyTorch's ``default_collate``, with a quicker way for labels."""

import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils.collate import collate, collate_int_fn, default_collate_fn_map


def quick_default_collate(samples: Any) -> Any:
    """Return what ``default_collate`` does. ``torch.tensor`` takes longer over a cheap sample's int than its read."""
    functions = default_collate_fn_map
    if functions.get(int) is collate_int_fn:  # users may put in their own at any time
        functions = {**functions, int: _collate_ints}
    return collate(samples, collate_fn_map=functions)


def _collate_ints(values: Sequence[Any], *, collate_fn_map: object = None) -> torch.Tensor:
    if type(values[0]) is not int:  # such as a bool
        return torch.tensor(values)
    try:
        packed = bytearray(struct.pack(f"{len(values)}q", *values))
    except (struct.error, TypeError):  # more than 64 bits, or a float among them, which may be a tensor
        return torch.tensor(values)
    return torch.asarray(packed, dtype=torch.int64, copy=True)
