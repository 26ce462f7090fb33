"""The functions that users call."""

import atexit
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from ..report import Report
from .libraries import known
from .options import Options, parse
from .session import Session, report_of
from .status import Status, status_of
from .switchboard import SWITCHBOARD, Claim

Attack = TypeVar("Attack", bound=Callable[..., Any])

_sessions = [SWITCHBOARD.standing.session]


class Audit:
    """The handle of an `audit` block."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def report(self) -> Report:
        """What the block has seen so far."""
        return report_of(self._session)


def patch_all(**options: Any) -> None:
    """Watch the attacks of every supported library, and print a summary on stderr at exit.

    Works before or after the libraries are imported. Options:

    fix: return the best point on the attack's path (default True). False only watches.
    probes: run I1, I2 and I6, which query the model (default True).
    target: the model that is really defended, when the attack runs on a surrogate.
    reject: the class index that means "rejected". Landing there is no success.
    early_stop: spend no more model work on samples that are already broken (default False).
    strict: raise our own errors instead of reporting them (default False).
    thresholds: a dict that overrides thresholds of the indicators.
    """
    _patch(list(known()), options)


def patch(library: str, **options: Any) -> None:
    """Like `patch_all`, for one of foolbox, art, torchattacks, cleverhans and autoattack."""
    if not isinstance(library, str) or library not in known():
        raise ValueError(f"unknown library {library!r}: choose from {', '.join(known())}")
    _patch([library], options)


def watch(function: Attack) -> Attack:
    """Watch a hand-written attack, such as `pgd(model, x, y, eps)`.

    It may return the points, the perturbation, or only counts. It takes the options of the
    current `audit` or `patch_all`, or else the defaults.
    """
    if not callable(function):
        raise TypeError(f"watch decorates an attack function, not {function!r}")

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        from .named import run_watched  # imports torch

        audience = SWITCHBOARD.any_listener()
        if audience is None:
            _summarise_at_exit()
        session, options = audience or (SWITCHBOARD.standing.session, Options())
        return run_watched(function, args, kwargs, session, options)

    return cast(Attack, watched)


def unpatch_all() -> None:
    """Restore every name that was replaced. What was seen stays in `report()`."""
    SWITCHBOARD.release_all()


def status() -> dict[str, Status]:
    """For each library: "absent", "pending", "patched", "untested version" or "failed"."""
    installations = SWITCHBOARD.installations
    return {name: status_of(library, installations.get(name)) for name, library in known().items()}


def report() -> Report:
    """All that this process has seen so far, `audit` blocks included."""
    return report_of(*_sessions)


@contextmanager
def audit(**options: Any) -> Iterator[Audit]:
    """Patch for one block, and give it a report of its own. Takes the options of `patch_all`."""
    claim = Claim(options=dict.fromkeys(known(), parse(options)), thread=threading.get_ident())
    _sessions.append(claim.session)
    try:
        SWITCHBOARD.open_audit(claim)
        yield Audit(claim.session)
    finally:
        SWITCHBOARD.close_audit(claim)


def _patch(libraries: list[str], options: dict[str, Any]) -> None:
    SWITCHBOARD.claim(dict.fromkeys(libraries, parse(options)))
    _summarise_at_exit()


def _summarise_at_exit() -> None:
    atexit.unregister(_summarise)
    atexit.register(_summarise)


def _summarise() -> None:
    if SWITCHBOARD.commanded:
        return
    summary = report_of(SWITCHBOARD.standing.session)
    # A spawned data-loading worker runs the script's top level, and has nothing to tell.
    multiprocessing = sys.modules.get("multiprocessing")
    is_worker = multiprocessing is not None and multiprocessing.parent_process() is not None
    in_vain = SWITCHBOARD.standing.options and not is_worker and not report().evaluations
    if (summary.evaluations or in_vain) and sys.stderr is not None and not sys.stderr.closed:
        summary.show(sys.stderr)
