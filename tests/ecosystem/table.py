"""The results as the table in docs/compatibility.md."""

import re
from importlib.metadata import version

from tests.ecosystem.runs import resumed_exactly, warned
from tests.ranks import ROOT

PAGE = ROOT / "docs" / "compatibility.md"
HEADER = [
    '| Library | Set-up | The Strategy | Resume | The audit under `"ddp"` | The audit under the Strategy |',
    "|---|---|---|---|---|---|",
]


def row_of(setup, results):
    name = setup.name if setup.healthy else f"{setup.name} †"
    audits = [audit_says(results[way][0]) for way in ("ddp, audited", "strategy, audited")]
    return f"| {' | '.join([setup.library, name, strategy_does(results['strategy']), resume_is(results), *audits])} |"


def strategy_does(runs):
    if runs[0].error:
        return f"raises `{runs[0].error}`"
    if warned(runs, "is left to Lightning"):
        return "left to Lightning"
    if warned(runs, "already split") or any("loader runs" in line and "presplit=True" in line for line in runs[0].log):
        return "taken as split"
    if any("ddp_partitioned: the train loader" in line for line in runs[0].log):
        return "upgraded"
    return "says nothing"


def resume_is(results):
    if results["resumed"][0].error:
        return f"raises `{results['resumed'][0].error}`"
    if warned(results["resumed"], "resume"):
        return "warns"
    return "exact" if resumed_exactly(results) else "differs silently"


def audit_says(run):
    if run.error:
        return f"raises `{run.error}`"
    if run.findings:
        return "warns: " + ", ".join(sorted({check for check, _ in run.findings}))
    return "no finding"


def rows_on_page():
    return [line for line in PAGE.read_text().splitlines() if line.startswith("|") and line not in HEADER]


def rewrite_page(rows, libraries):
    text = re.sub(r"(^\|.*\n)+", lambda _: "\n".join([*HEADER, *rows, ""]), PAGE.read_text(), flags=re.MULTILINE)
    versions = "".join(f"- {name} {version(name)}\n" for name in ["torch", "lightning", *libraries])
    PAGE.write_text(f"{text.partition('## Versions')[0]}## Versions\n\n{versions}")
