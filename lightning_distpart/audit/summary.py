"""The few lines that the audit prints when a run ends."""

from collections.abc import Mapping, Sequence

from lightning_distpart.audit.results import Verdict

_FINDINGS = ("failed", "warning")


def summary(stage: str, verdicts: Mapping[str, Mapping[str, Verdict]], notes: Sequence[str] = ()) -> str:
    """Describe each loader's verdicts, by check. Checks that have no meaning in this run are left out."""
    if not verdicts:
        return f"PartitionAudit ({stage}): nothing was checked, because no loader gave a batch."
    found = sum(verdict.status in _FINDINGS for checks in verdicts.values() for verdict in checks.values())
    headline = {0: "no findings", 1: "1 finding"}.get(found, f"{found} findings")
    lines = [f"PartitionAudit ({stage}): {headline}."]
    for loader, checks in verdicts.items():
        lines += [f"  {loader}: {line}" for line in _lines(checks)]
    return "\n".join([*lines, *(f"  note: {note}" for note in notes)])


def _lines(checks: Mapping[str, Verdict]) -> list[str]:
    lines = []
    if passed := [check for check, verdict in checks.items() if verdict.status == "passed"]:
        lines.append(f"passed {', '.join(passed)}")
    unchecked: dict[str, list[str]] = {}
    for check, verdict in checks.items():
        if verdict.status in _FINDINGS:
            lines.append(f"{verdict.status.upper()} {check}: {' '.join(verdict.detail.splitlines())}")
        elif verdict.status == "not checked" and verdict.applies:
            unchecked.setdefault(verdict.detail, []).append(check)
    return lines + [f"not checked {', '.join(names)}: {reason}" for reason, names in unchecked.items()]
