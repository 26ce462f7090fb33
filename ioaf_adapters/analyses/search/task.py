"""The search's algorithm still calls `attack.threat_of` by this name."""

from .attack import threat_of

arguments_of = threat_of
