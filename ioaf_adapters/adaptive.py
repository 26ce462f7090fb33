"""What goes with `search`: its results, saved attacks, and further backbones."""

from .search.algorithm import Searched
from .search.attack import AdaptiveAttack, Attacked
from .search.backbones import register_backbone

__all__ = ["AdaptiveAttack", "Attacked", "Searched", "register_backbone"]
