"""Checking a user's sample, and turning it into a document: arrays of one length, which `rows` can join."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_distpart.data import Sample
from lightning_distpart.sources.windows import UnfitSample

Document = dict[str, NDArray[Any]]
_MADE_HERE = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def fields_of(sample: Sample) -> tuple[Mapping[str, Any], int]:
    """Return a sample's fields as they are, with the tokens first, and their common length."""
    fields = sample if isinstance(sample, Mapping) else {"input_ids": sample}
    if "input_ids" in fields and next(iter(fields)) != "input_ids":
        fields = {"input_ids": fields["input_ids"], **fields}
    lengths = {name: _length_of(name, values) for name, values in fields.items()}
    if len(distinct := set(lengths.values())) > 1:
        raise UnfitSample(f"has fields of unequal length: {lengths}. Each field needs one value for each token.")
    if not any(distinct):
        raise UnfitSample("is an empty document. Filter such samples out, or give each an end-of-text token.")
    return fields, distinct.pop()


def as_document(fields: Mapping[str, Any], span: slice = slice(None)) -> Document:
    """Copy these tokens of each field. A memory-mapped document is not read beyond them."""
    document = {name: _as_array(name, values[span]) for name, values in fields.items()}
    mask = document.pop("attention_mask", None)
    if mask is not None and not (mask == 1).all():
        raise UnfitSample("has an attention_mask that is not all ones. Tokenise without padding: packing replaces it.")
    if not document:
        raise UnfitSample("has only an attention_mask. Give its tokens as 'input_ids'.")
    name, tokens = next(iter(document.items()))
    if tokens.ndim > 1:
        raise UnfitSample(
            f"has {name!r} of shape {tokens.shape}, not one sequence of tokens. Leave out a tokenizer's "
            "return_tensors, and give several fields as a dict."
        )
    return document


def require_fields_of(first: Document, document: Document) -> None:
    found, wanted = ({name: values.shape[1:] for name, values in one.items()} for one in (document, first))
    if found != wanted:
        raise UnfitSample(
            f"has the fields and shapes for each token {found}, and others have {wanted}. Give all the same ones."
        )


def _length_of(name: str, values: Any) -> int:
    if name in _MADE_HERE:
        raise UnfitSample(f"has a field {name!r}, which Packed makes itself. Remove or rename it.")
    if isinstance(values, list | tuple | range) or getattr(values, "ndim", 0) > 0:
        return len(values)
    raise _not_numbers(name, f"one {type(values).__name__}")


def _as_array(name: str, values: Any) -> NDArray[Any]:
    if isinstance(values, torch.Tensor) and values.dtype is torch.bfloat16:  # which NumPy lacks
        values = values.float()
    try:
        array = np.asarray(values.numpy(force=True) if isinstance(values, torch.Tensor) else values).copy()
    except (TypeError, ValueError):
        raise _not_numbers(name, "values that do not make one array") from None
    if array.dtype.kind in "iu":  # token files often hold uint16, which no embedding takes
        return array.astype(np.int64, copy=False)
    if array.dtype.kind not in "fb":
        raise _not_numbers(name, f"values of the type {array.dtype}")
    is_from_python = array.dtype.kind == "f" and not hasattr(values, "dtype")
    return array.astype(np.float32) if is_from_python else array


def _not_numbers(name: str, found: str) -> UnfitSample:
    return UnfitSample(
        f"has {found} for {name!r}, not a sequence of numbers. Tokenise text first, and remove the fields that do not "
        "have one value for each token."
    )
