"""--repair, --checks and --search: what is done to each evaluation beyond watching it."""

from ..patching.case import Measured
from ..patching.session import Session
from .plan import Plan


class FollowUps:
    def __init__(self, plan: Plan, session: Session) -> None:
        pass

    def add(self, call: Measured) -> None:
        pass

    def clear(self) -> None:
        pass

    def run(self) -> None:
        pass
