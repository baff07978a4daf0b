"""Format the findings of a comparison."""

from collections.abc import Sequence
from typing import NamedTuple

from pointserve.testing.case import Case, Finding


class Verdict(NamedTuple):
    agrees: bool
    text: str


def format_findings(case: Case, findings: Sequence[Finding]) -> str:
    lines = []
    for finding in findings:
        lines.append(f"{finding.output}: {'; '.join([_format_counts(finding), *finding.remarks])}")
        lines += [f"    {example}" for example in finding.examples]
        if finding.hint:
            lines.append(f"  hint: {finding.hint}")
    lines += [f"{n}: not given, so not checked" for n in case.expected if n not in case.actual]
    return "\n".join(lines)


def _format_counts(finding: Finding) -> str:
    if finding.format_error:
        return finding.format_error
    total = f"{finding.total_count:,} {finding.unit}"
    if not finding.real_count and not finding.borderline_count:
        return f"{total} agree"
    counts = f"{finding.real_count:,} real, {finding.borderline_count:,} borderline"
    return f"{total}; differences: {counts}"


def get_verdict(findings: Sequence[Finding], allow_borderline: bool, option_name: str) -> Verdict:
    """Return the overall result. `option_name` is how the user enables `allow_borderline`."""
    if incorrect_outputs := [finding.output for finding in findings if finding.real_count]:
        return Verdict(False, f"DISAGREE: real differences in {', '.join(incorrect_outputs)}")
    if not any(finding.borderline_count for finding in findings):
        return Verdict(True, f"AGREE on {', '.join(finding.output for finding in findings)}")
    location = "on rounding boundaries or ties"
    if allow_borderline:
        return Verdict(True, f"AGREE, but for differences {location}")
    return Verdict(False, f"DISAGREE, only {location}; {option_name} accepts these")
