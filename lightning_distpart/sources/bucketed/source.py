"""`Bucketed` itself. It checks its arguments, and stands for the source in `indexed` or the one in `streamed`."""

from typing import Literal

from lightning_distpart.arguments import one_of, whole_number
from lightning_distpart.sources.bare import as_source
from lightning_distpart.sources.batcher import Facade
from lightning_distpart.sources.bucketed.indexed import BucketedDataset
from lightning_distpart.sources.bucketed.streamed import StreamBucketing
from lightning_distpart.sources.columns import Data, Lengths
from lightning_distpart.sources.stream import Stream


class Bucketed(Facade):
    """A source that batches samples of similar length under a token budget.

    In each device's batch, the number of samples times the longest one's length is at most ``max_tokens``. So the
    loader takes no batch size. Padding is your ``collate_fn``'s job, and `token_weight` weights the ranks' losses.

    A dataset's batches differ in each epoch, but their number does not. They are the same for any device count: more
    devices take more of them at a time. Evaluation runs from the longest samples to the shortest.

    Lengths within 5% of each other are shuffled together. Last batches that are fewer than the ranks are left out, or
    with ``drop_last=False`` split among them. `gather_predictions` restores the dataset's order.

    Args:
        dataset: A dataset, or a `Stream`, which is batched after its ``transform``. Or a `Uniform`, `Weighted`,
            `Balanced` or `CustomSource`, whose draws are then batched, in about their order.
        lengths: The length in tokens of each sample of the dataset. For a stream, a function that gives a sample's.
            With two numbers for each sample, such as a source's and a target's, the budget covers both sides, each
            padded separately.
        max_tokens: The budget for one device's batch, padding included. Make it several times the longest sample.
        on_oversize: What to do with samples longer than ``max_tokens``: ``"raise"``, ``"skip"`` them, or ``"isolate"``
            each in a batch of its own. Evaluation refuses to skip samples.

    Raises:
        TypeError: If ``dataset`` is any other source. Also if ``lengths`` is a function for a dataset, or
            is not one for a stream.
        ValueError: If ``lengths`` does not give whole numbers for each sample, or a sample is too long under
            ``on_oversize="raise"``. For a stream these are a `StreamError`, when the sample is read.

    Examples:
        >>> from lightning_distpart import Bucketed, PartitionedLoader, Stream
        >>> words = ["a", "bbbb", "cc", "dddd", "e"]
        >>> source = Bucketed(words, [len(word) for word in words], max_tokens=8)
        >>> sorted(sorted(batch) for batch in PartitionedLoader(source))
        [['a', 'cc', 'e'], ['bbbb', 'dddd']]
        >>> list(PartitionedLoader(Bucketed(Stream(words), len, max_tokens=8), mode="eval"))
        [['bbbb', 'dddd'], ['cc', 'a', 'e']]
    """

    def __init__(
        self,
        dataset: Data,
        lengths: Lengths,
        *,
        max_tokens: int,
        on_oversize: Literal["raise", "skip", "isolate"] = "raise",
    ) -> None:
        self._max_tokens = max_tokens = whole_number("max_tokens", max_tokens, minimum=1)
        self._on_oversize = one_of("on_oversize", on_oversize, ("raise", "skip", "isolate"))
        self._dataset = dataset
        source = as_source(dataset)
        if not isinstance(source, Stream):
            self._inner = BucketedDataset(source, lengths, max_tokens, on_oversize)
            self._lengths = self._inner._lengths
        elif callable(lengths):
            self._inner = source._grouped_by(StreamBucketing(lengths, max_tokens, on_oversize))
            self._lengths = lengths  # type: ignore[assignment]
        else:
            raise TypeError(
                f"For a stream, lengths must be a function of the sample, such as len, not a {type(lengths).__name__}."
            )
