"""`Packed` itself. It checks its arguments, and stands for the source in `indexed` or the one in `streamed`."""

from collections.abc import Mapping
from numbers import Real
from typing import Any, Literal

import numpy as np
import torch

from lightning_distpart.arguments import flag, one_of, whole_number
from lightning_distpart.core.source import Facts
from lightning_distpart.order.keys import Ints
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.batcher import Facade, dataset_and_order
from lightning_distpart.sources.columns import Data, Weights, as_counts
from lightning_distpart.sources.packed.indexed import PackedDataset
from lightning_distpart.sources.packed.rows import IGNORED_LABEL, PadValue, RowFormat
from lightning_distpart.sources.packed.streamed import StreamJoining, StreamPacking
from lightning_distpart.sources.stream import Stream

_MOST_ROWS = 10**8  # that documents fill by themselves


class Packed(Facade):
    """A source that packs documents into rows of ``max_length`` tokens, with almost no padding.

    Use it to train a language model. The batch size counts rows. A document is a sequence of tokens, or a dict of
    sequences of one length. No tokens are added, so append an end-of-text token yourself.

    A batch is a dict for a Hugging Face model. Call the model with ``use_cache=False``, which keeps the documents in a
    row apart. A Trainer checks that. For attention of your own, use `attention_mask`. The batch holds:

    - each field of the documents. A bare sequence becomes ``input_ids``.
    - ``labels``, if given, with -100 at padding and at each document's first token. Give them unshifted.
    - ``position_ids``, which start again from 0 at each document.
    - ``seq_idx``, which numbers the batch's documents and is -1 at padding.
    - FlashAttention's ``cu_seq_lens_q``, ``cu_seq_lens_k``, ``max_length_q`` and ``max_length_k``.

    A dataset's lengths are packed once, longest first, each into the fullest row that has room. Each epoch shuffles the
    rows, and swaps documents of similar length, for which up to 0.7% of a row may be kept free. A document's random
    draws depend on the epoch and its index, so that the pieces of a split one fit together. With ``"concatenate"``, a
    document is read again for each row that has a piece of it, so tokenise very long ones beforehand.

    Each piece of a split document counts as a document. With ``"fit"``, a row is left out if it would hold only pieces
    without a label. For a dataset that covers pieces of one token, and a stream with ``sizes`` keeps them.

    `preview`, the audit and predictions count rows. A ``collate_fn`` gets a list of rows, and must keep ``seq_idx``,
    from which tokens are counted. The check for ``isolate`` runs the model's backbone two or three times more, once for
    each way in which it is called, and changes no state. A loop of your own is not checked.

    Args:
        data: A dataset of documents, or a `Stream`, which is packed after its ``transform``. Or a `Uniform`,
            `Weighted`, `Balanced` or `CustomSource`, whose draws are then packed, some hundred rows at a time.
        max_length: The number of tokens in a row.
        lengths: The number of tokens in each document of the dataset. For a stream, leave it out.
        method: ``"fit"`` keeps each document whole if it fits a row. ``"concatenate"`` joins the documents and cuts
            full rows, as GPT-style pre-training does, so that shares of rows are shares of tokens.
        pad_value: The value that pads ``input_ids``, or the first field if there is none of that name. Other fields are
            padded with 0. A dict gives a value for each field.
        on_oversize: What to do with a document longer than a row: ``"split"`` it over rows, ``"truncate"`` it and log
            what is cut, or ``"raise"``.
        isolate: Whether the documents in a row must not see each other. A Trainer then refuses a transformers model in
            which they do, at its first batch.

    Raises:
        TypeError: If ``data`` is any other source, or ``pad_value`` is not a number or a dict of them.
            Also if ``lengths`` is missing for a dataset, or given for a stream.
        ValueError: For an empty document, wrong ``lengths``, fields of unequal length, or a document that is too long
            under ``on_oversize="raise"``. It names the sample, and may come only when that is read. For a stream it is
            a `StreamError`.

    Examples:
        >>> from lightning_distpart import Packed, PartitionedLoader
        >>> source = Packed([[1, 2], [3, 4, 5], [6, 7, 8, 9]], 5, lengths=[2, 3, 4])
        >>> batch = next(iter(PartitionedLoader(source, mode="eval", batch_size=2)))
        >>> batch["input_ids"].tolist()
        [[6, 7, 8, 9, 0], [3, 4, 5, 1, 2]]
        >>> batch["position_ids"].tolist()
        [[0, 1, 2, 3, 0], [0, 1, 2, 0, 1]]
    """

    def __init__(
        self,
        data: Data,
        max_length: int,
        *,
        lengths: Weights | None = None,
        method: Literal["fit", "concatenate"] = "fit",
        pad_value: PadValue = 0,
        on_oversize: Literal["split", "truncate", "raise"] = "split",
        isolate: bool = True,
    ) -> None:
        self._isolate = flag("isolate", isolate)
        self._data = data
        self._max_length = max_length = whole_number("max_length", max_length, minimum=1, maximum=2**31 - 1)
        self._pad_value = _checked_pad_value(pad_value)
        self._on_oversize = one_of("on_oversize", on_oversize, ("split", "truncate", "raise"))
        self._method = one_of("method", method, ("fit", "concatenate"))
        joins = method == "concatenate"
        if joins and on_oversize != "split":
            raise ValueError(f"method='concatenate' cuts wherever a row ends. Leave on_oversize={on_oversize!r} out.")
        row_format = RowFormat(max_length, self._pad_value)
        source = as_source(data)
        if isinstance(source, Stream):
            if lengths is not None:
                raise TypeError("A stream's documents are measured as they are read. Leave lengths out.")
            self._inner = source._grouped_by((StreamJoining if joins else StreamPacking)(row_format, on_oversize))
            return
        dataset, drawn = dataset_and_order("Packed", source)
        self._lengths = lengths = _checked_lengths(lengths, len(dataset))
        if on_oversize == "split" and (rows := (lengths // max_length).sum(dtype=float)) > _MOST_ROWS:
            raise ValueError(
                f"lengths of up to {lengths.max():,} would fill {rows:,.0f} rows, and the limit is {_MOST_ROWS:,}. "
                "Check that they count tokens. For so much data, pack a Stream."
            )
        if on_oversize == "raise" and len(oversize := np.flatnonzero(lengths > max_length)):
            raise ValueError(
                f"Sample {oversize[0]} has {lengths[oversize[0]]} tokens, over max_length={max_length}. Raise that to "
                f"{lengths.max()}, or pass on_oversize='split' or 'truncate'."
            )
        self._inner = PackedDataset(dataset, drawn, lengths, row_format, split=on_oversize != "truncate", joins=joins)

    def _facts(self) -> Facts:
        return super()._facts()._replace(isolates=self._isolate)

    @staticmethod
    def attention_mask(batch: Mapping[str, Any], *, causal: bool = True) -> torch.Tensor:
        """Return a mask for ``scaled_dot_product_attention`` that keeps the documents in a row apart.

        Padding attends to padding, so that no token is left with nothing to attend to.

        Args:
            batch: A batch of packed rows. Only its ``seq_idx`` is read.
            causal: Whether a token attends only to the tokens of its document up to itself.

        Returns:
            A bool tensor of shape ``(rows, 1, max_length, max_length)``, on the batch's device. It is True where a
                token may attend.

        Examples:
            >>> import torch
            >>> from lightning_distpart import Packed
            >>> Packed.attention_mask({"seq_idx": torch.tensor([[0, 0, 1]])})[0, 0].int().tolist()
            [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
        """
        documents = batch["seq_idx"]
        same: torch.Tensor = documents[:, None, :, None] == documents[:, None, None, :]
        return same.tril() if flag("causal", causal) else same


def _checked_pad_value(pad_value: Any) -> PadValue:
    by_field = pad_value if isinstance(pad_value, Mapping) else {"input_ids": pad_value}
    if not all(isinstance(value, Real) for value in by_field.values()):
        raise TypeError(
            f"pad_value must be a number, or a dict with one for each field, not {pad_value!r}. If the tokenizer has "
            "no padding token, any token will do."
        )
    if by_field.get("labels", IGNORED_LABEL) != IGNORED_LABEL:
        raise ValueError("labels are always padded with -100. Leave them out of pad_value.")
    return dict(pad_value) if isinstance(pad_value, Mapping) else pad_value


def _checked_lengths(lengths: Weights | None, size: int) -> Ints:
    if lengths is None or callable(lengths):
        raise TypeError(
            "To pack a dataset, give lengths=, a list or array with each sample's number of tokens. "
            "To have them measured while reading, pack Stream(dataset)."
        )
    counts = as_counts("lengths", lengths, size, each="sample")
    if len(empty := np.flatnonzero(counts == 0)):
        raise ValueError(f"Sample {empty[0]} is an empty document. Filter those out, or add an end-of-text token.")
    return counts
