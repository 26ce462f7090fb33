"""This module brings a report of an earlier release up to date as it is loaded.

`storage` passes every file through `upgraded`, and no other module knows that files have an age.
An upgrade never invents a figure and never judges again: what was stored stays as it was, and
saving the report writes the same values back. tests/formats has a sample of each kind of file.

Format 1 has only ever gained keys. `decoding` gives a missing key its field's default, and each
default means "not known", which is right for a file from before that key:

- Without a `tolerance` among its thresholds, the file is from before the counter-attack. Nothing
  measured the effect of a failure then, so every sign of one counts against the evaluation.
- Without a `full_name`, an evaluation stays unnamed.
- Without `model_settings`, or the column `clean_margin`, it is recognised by its digests alone.

A change for which no default is right needs a step in `upgraded`.
"""

from typing import Any

from .indicators import INDICATORS


def upgraded(stored: Any) -> Any:
    """Return one evaluation's parsed JSON as this release would have written it.

    The JSON is not validated yet. What has the wrong shape passes through, for `decoding` to name.
    """
    if not isinstance(stored, dict) or not isinstance(stored.get("indicators"), dict):
        return stored
    return stored | {"indicators": _with_every_indicator(stored["indicators"])}


def _with_every_indicator(indicators: dict[str, Any]) -> dict[str, Any]:
    """An indicator that the file does not have must count as unmeasured, and never as clear."""
    unmeasured = {"status": "not_measured", "reason": "the file does not say"}
    return dict.fromkeys(INDICATORS, unmeasured) | indicators
