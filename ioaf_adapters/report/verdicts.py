"""From indicators and findings to a verdict."""

from collections.abc import Iterable, Mapping

from .data import Finding, Indicator, Verdict


def verdict(indicators: Mapping[str, Indicator], findings: Iterable[Finding]) -> Verdict:
    statuses = {indicator.status for indicator in indicators.values()}
    effects = {finding.effect for finding in findings}
    if "invalid" in effects:
        return "invalid"
    if "triggered" in statuses or "unreliable" in effects:
        return "unreliable"
    if "not_measured" in statuses or "not_checked" in effects:
        return "not_checked"
    return "no_known_failure"
