"""A name by which a `PartitionAudit` that was pickled by the first release asks for its options."""

from lightning_distpart.audit.auditor import AuditOptions as Options

__all__ = ["Options"]
