"""Samples as chunks of bytes for `transfer` to send, with each tensor's own elements written raw."""

import io
import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import torch

CHUNK_BYTES = 2**23
Chunk = tuple[int, list[torch.Tensor]]
"""A number of samples, and the tensors that carry them."""


class _Pickler(pickle.Pickler):
    """Plain pickle would send the whole storage behind a tensor that is one row of a large one."""

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, torch.Tensor) or not is_dense(value):
            return NotImplemented
        if type(value) is torch.Tensor:
            return _tensor_from, (bytearray(raw_bytes(value.detach().cpu()).numpy()), value.dtype, tuple(value.shape))
        compact = value
        if value.untyped_storage().nbytes() > value.nbytes:
            compact = value.detach().clone()
            vars(compact).update(vars(value))
        return compact.__reduce_ex__(5)  # a subclass knows best how to be rebuilt


def packed(samples: Iterable[tuple[int, object]]) -> Iterator[Chunk]:
    """Pickle samples, which come with their indices, into chunks of about `CHUNK_BYTES`."""
    samples = iter(samples)
    while True:
        file = io.BytesIO()
        pickler = _Pickler(file, protocol=5)
        count = 0
        for index, sample in samples:
            try:
                pickler.dump(sample)
            except Exception as error:
                raise TypeError(
                    f"Sample {index} cannot be sent: {error}. Make samples of tensors and other picklable values."
                ) from error
            pickler.clear_memo()  # a dataset may fill one object again and again
            count += 1
            if file.tell() >= CHUNK_BYTES:
                break
        if not count:
            return
        yield count, [torch.frombuffer(file.getbuffer(), dtype=torch.uint8)]


def unpack(chunk: torch.Tensor, count: int) -> list[object]:
    file = io.BytesIO(chunk.numpy().data)
    return [pickle.load(file) for _ in range(count)]


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a flat view of the tensor's bytes, or of a copy if it is not contiguous."""
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _tensor_from(raw: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(raw, dtype=dtype).view(shape) if raw else torch.empty(shape, dtype=dtype, device="cpu")
