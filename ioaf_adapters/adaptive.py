"""What goes with `search`: its results, saved attacks, and further backbones."""

from .analyses.search.attack import AdaptiveAttack, Attacked
from .analyses.search.backbones import register_backbone
from .analyses.search.result import Searched

__all__ = ["AdaptiveAttack", "Attacked", "Searched", "register_backbone"]
