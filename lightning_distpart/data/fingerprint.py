"""All digests of data. They are equal across processes and machines.

`fingerprint` covers samples and batches of any shape, and the functions at the end cover arrays and plain values.
Checkpoints hold such digests, so no value may ever change.
"""

import dataclasses
import datetime
import decimal
import enum
import hashlib
import numbers
import os
import uuid
from collections import deque
from collections.abc import Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_distpart.data.foreign import is_from

Fields = dict[str, bytes]
"""The digest of each field, by its path, such as ``['image']``."""

_SCALARS = (type(None), numbers.Number, str, bytes, np.generic)
_NAMED_BY_TEXT = (enum.Enum, os.PathLike, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
_DEEPEST = 16


def fingerprint(value: object) -> bytes:
    """Return 8 bytes that stand for the contents of a sample or a batch."""
    return _digest(*(part for path, digest in field_fingerprints(value).items() for part in (path.encode(), digest)))


def field_fingerprints(value: object) -> Fields:
    """Digest each field. Objects whose contents cannot be read are left out."""
    digests = ((path, _leaf_digest(leaf)) for path, leaf in leaves(value))
    return {path: digest for path, digest in digests if digest is not None}


def is_readable(value: object) -> bool:
    """Whether `fingerprint` covers all of it. If not, equal fingerprints prove nothing."""
    return all(
        isinstance(leaf, torch.Tensor | np.ndarray) or _leaf_digest(leaf) is not None for _, leaf in leaves(value)
    )


def differing_fields(first: Fields, other: Fields) -> list[str]:
    return sorted({path for path, _ in first.items() ^ other.items()})


def leaves(value: object, path: str = "", within: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield the tensors, arrays, plain values and flat lists in nested containers, each with its path."""
    parts = _parts(value)
    if parts is None:
        yield path, value
    elif id(value) not in within and len(within) < _DEEPEST:
        for step, part in parts:
            yield from leaves(part, path + step, (*within, id(value)))


def is_flat(value: object) -> bool:
    """Whether it is a sequence of numbers or strings, which counts as one field."""
    return isinstance(value, list | tuple | deque) and all(isinstance(item, _SCALARS) for item in value)


def _parts(value: Any) -> list[tuple[str, object]] | None:
    """Return what a container holds, each part with the step that leads to it in a path. Return None for a leaf."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return [("", value.tolist())]
    if isinstance(value, torch.Tensor) and value.is_nested:
        return [("", list(value.unbind()))]
    if (
        isinstance(value, (torch.Tensor, np.ndarray, Set, _SCALARS, _NAMED_BY_TEXT))
        or is_flat(value)
        or is_image(value)
    ):
        return None
    if isinstance(value, Mapping):
        return sorted(((f"[{key!r}]", item) for key, item in value.items()), key=lambda part: part[0])
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(f".{name}", getattr(value, name)) for name in value._fields]
    if isinstance(value, list | tuple | deque):
        return [(f"[{index}]", item) for index, item in enumerate(value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f".{field.name}", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    if hasattr(type(value), "to_numpy"):  # pandas and its kin
        return [("", value.to_numpy())]
    if callable(value) and not hasattr(type(value), "__getitem__"):  # a function or a tokenizer is not data
        return None
    names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
    return [(f".{name}", getattr(value, name, None)) for name in sorted(names) if not name.startswith("__")] or None


def is_image(value: object) -> bool:
    return is_from(value, "PIL", "Image")


def _image_digest(image: Any) -> bytes | None:
    """One that has only been opened is known by its file. To decode it is the transform's job, and may fail."""
    if not getattr(image, "tile", None):
        return _digest(f"{image.mode}{image.size}{image.getpalette()}".encode(), image.tobytes())
    try:
        place = image.fp.tell()
        image.fp.seek(0)
        contents = image.fp.read()
        image.fp.seek(place)
    except (AttributeError, OSError, ValueError):  # its file has been closed
        return None
    return _digest(contents, str(image.tell()).encode())


def _leaf_digest(value: Any) -> bytes | None:
    if isinstance(value, torch.Tensor):
        return _tensor_digest(value)
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "fc" and np.isnan(value).any():  # NaNs differ in their sign and payload
            value = np.where(np.isnan(value), np.nan, value)
        contents = np.ascontiguousarray(value, value.dtype.newbyteorder("<"))
        return _digest(f"{contents.dtype}{value.shape}".encode(), contents.tobytes())
    if isinstance(value, Set):
        return _digest(*sorted(map(fingerprint, value)))
    if isinstance(value, _SCALARS) or is_flat(value):
        items = [value] if isinstance(value, _SCALARS) else value
        return _digest(ascii([item.item() if isinstance(item, np.generic) else item for item in items]).encode())
    if isinstance(value, (*_NAMED_BY_TEXT, range)):
        return _digest(ascii(str(value)).encode())
    if isinstance(value, bytearray | memoryview):
        return _digest(bytes(value))
    return _image_digest(value) if is_image(value) else None


def _tensor_digest(tensor: torch.Tensor) -> bytes | None:
    if tensor.is_meta:
        return None
    header = f"{tensor.dtype}{tuple(tensor.shape)}".encode()
    tensor = tensor.detach().cpu()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout is not torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return _digest(header, fingerprint([entries.indices(), entries.values()]))
    if tensor.is_floating_point() and tensor.dtype not in (torch.float32, torch.float64):
        tensor = tensor.float()  # NumPy has no bfloat16 or float8
    elif tensor.dtype is torch.complex32:
        tensor = tensor.to(torch.complex64)
    return _digest(header, fingerprint(tensor.numpy(force=True)))


def _digest(*parts: bytes | memoryview) -> bytes:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(len(part).to_bytes(8, "little"))
        hasher.update(part)
    return hasher.digest()[:8]


def digest(values: NDArray[Any]) -> str:
    """Return a short name for an array's contents, the same on every machine."""
    return hashlib.sha256(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data).hexdigest()[:16]


def digest_of_text(plain_values: object) -> str:
    """Return a short name for strings and numbers, or for lists or tuples of them."""
    return hashlib.sha256(ascii(plain_values).encode()).hexdigest()[:16]


def blake_digest(plain_values: object) -> str:
    """As `digest_of_text`, but with another hash. Checkpoints hold both kinds, so neither can replace the other."""
    return hashlib.blake2b(ascii(plain_values).encode(), digest_size=8).hexdigest()
