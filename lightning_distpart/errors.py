"""The package's errors and its warning category."""


class PartitionWarning(UserWarning):
    """The category of every warning from this package."""


class RankMismatchError(ValueError):
    """Ranks disagree on their data or settings."""


class ResumeError(ValueError):
    """A saved state is damaged, has an unknown format, or belongs to other data."""


class AuditError(AssertionError):
    """The base of the audit's findings."""


class DatasetLocallyNondeterministic(AuditError):
    """Two reads of one index differ."""


class DatasetDistributedNondeterministic(AuditError):
    """An index gives different samples on different ranks, or reading it reseeds a global generator."""


class ShardOverlapError(AuditError):
    """Several ranks or workers were given the same samples."""


class UnevenStepsError(AuditError):
    """Ranks would take different numbers of steps, and hang."""


class DataLeakError(AuditError):
    """Held-out samples are among the training samples."""


class PeerMismatchError(AuditError):
    """Ranks that work on one batch together, such as tensor-parallel peers, were given different data."""


class StreamError(RuntimeError):
    """A stream's ``read`` or ``transform`` failed, or a shard does not have its stated size."""
