"""Names by which a `PartitionAudit` that was pickled by the first release asks for what it had trained on."""

from lightning_distpart.audit.leakage import LeakFinder, Selection

__all__ = ["LeakFinder", "Selection"]


class _Same:
    """Stood for a dataset's identity, which no pickle keeps."""
