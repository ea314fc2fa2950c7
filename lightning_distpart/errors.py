"""The package's errors and its warning category."""


class PartitionWarning(UserWarning):
    """The category of every warning from this package."""


class RankMismatchError(ValueError):
    """Ranks disagree on their data or settings."""


class ResumeError(ValueError):
    """A saved state is damaged, has an unknown format, or belongs to other data."""
