"""The public functions that turn the watching of attacks on and off, and return what it has seen.

`patch_all` and `patch` watch the libraries' attacks for the rest of the process, `audit` for one
block, and `watch` one hand-written attack. What is seen goes into a session: the process has one,
and each `audit` block has its own. `REGISTRY` does the patching, and knows the open blocks.

Importing this module must not import torch.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar, overload

from ..adapters.autograph import never_rewritten
from ..adapters.registry import integrations
from ..evaluation.options import Options, parse_options, parse_threat
from ..evaluation.session import LOCK, Session, report_of
from ..reporting import Report, Result
from . import notebook, summary
from .registry import REGISTRY, Scope
from .status import Status, status_of

Function = TypeVar("Function", bound=Callable[..., Any])
_Thresholds = Mapping[str, float] | None

_sessions = [REGISTRY.process.session]  # Each `audit` block's session follows the process's.
_seen_before_reset = False


class Audit:
    """The handle of an `audit` block. It prints, and shows in a notebook, as its report does."""

    def __init__(self, session: Session) -> None:
        self._session = session

    @property
    def report(self) -> Report:
        """The report of what the block has seen so far."""
        return report_of(self._session)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data."""
        return self.report.to_dict()

    __str__ = Result.__str__
    _repr_html_ = Result._repr_html_


def patch_all(
    *,
    name: str | None = None,
    fix: bool = True,
    probes: bool = True,
    counter_attack: bool = True,
    target: Any = None,
    reject: int | Callable[[Any], Any] | None = None,
    margin: Callable[[Any, Any], Any] | None = None,
    ignore_index: int | None = None,
    early_stop: bool = False,
    strict: bool = False,
    pictures: bool = False,
    proof: bool = False,
    progress: bool = True,
    thresholds: _Thresholds = None,
    **unknown: NoReturn,
) -> None:
    """Watch the attacks of every supported library, and print a summary on stderr at exit.

    In a notebook, each cell that ran an attack ends with a summary too.

    name: what the report calls the model, such as "ResNet-18, TRADES". By default, its class.
    fix: return the best point on the attack's path. False only watches.
    probes: run I1, I2, I6 and the counter-attack, which query the model.
    counter_attack: attack some of the survivors, to measure how far the accuracy is too high.
    target: the model that is really defended, when the attack runs on a surrogate.
    reject: the class index that means "rejected", or a function from the model's output to a score
        for each row, which rejects above 0. A rejected point is no success.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    ignore_index: in a segmentation, the label of the pixels that do not count.
    early_stop: spend no more model work on samples that are already broken.
    strict: raise our own errors instead of reporting them.
    pictures: keep pictures of a few inputs in the report, and so in its file and on its page.
    proof: keep every adversarial example for `save_proof`, and not only the first 32 MB.
    progress: show on stderr how far our checks are, once they have taken a few seconds.
    thresholds: overrides by name, such as {"tolerance": 0.02}.
    unknown: any other keyword is refused, with a list of these.
    """
    options = parse_options(
        name=name,
        fix=fix,
        probes=probes,
        counter_attack=counter_attack,
        target=target,
        reject=reject,
        margin=margin,
        ignore_index=ignore_index,
        early_stop=early_stop,
        strict=strict,
        pictures=pictures,
        proof=proof,
        progress=progress,
        thresholds=thresholds,
        **unknown,
    )
    _patch(integrations(), options)


def patch(
    library: str,
    *,
    name: str | None = None,
    fix: bool = True,
    probes: bool = True,
    counter_attack: bool = True,
    target: Any = None,
    reject: int | Callable[[Any], Any] | None = None,
    margin: Callable[[Any, Any], Any] | None = None,
    ignore_index: int | None = None,
    early_stop: bool = False,
    strict: bool = False,
    pictures: bool = False,
    proof: bool = False,
    progress: bool = True,
    thresholds: _Thresholds = None,
    **unknown: NoReturn,
) -> None:
    """Watch the attacks of one library, as `patch_all` does for all of them.

    library: one of the names that `status()` lists, such as "foolbox".
    name: what the report calls the model, such as "ResNet-18, TRADES". By default, its class.
    fix: return the best point on the attack's path. False only watches.
    probes: run I1, I2, I6 and the counter-attack, which query the model.
    counter_attack: attack some of the survivors, to measure how far the accuracy is too high.
    target: the model that is really defended, when the attack runs on a surrogate.
    reject: the class index that means "rejected", or a function from the model's output to a score
        for each row, which rejects above 0. A rejected point is no success.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    ignore_index: in a segmentation, the label of the pixels that do not count.
    early_stop: spend no more model work on samples that are already broken.
    strict: raise our own errors instead of reporting them.
    pictures: keep pictures of a few inputs in the report, and so in its file and on its page.
    proof: keep every adversarial example for `save_proof`, and not only the first 32 MB.
    progress: show on stderr how far our checks are, once they have taken a few seconds.
    thresholds: overrides by name, such as {"tolerance": 0.02}.
    unknown: any other keyword is refused, with a list of these.
    """
    if not isinstance(library, str) or library not in integrations():
        raise ValueError(f"unknown library {library!r}: choose from {', '.join(integrations())}")
    options = parse_options(
        name=name,
        fix=fix,
        probes=probes,
        counter_attack=counter_attack,
        target=target,
        reject=reject,
        margin=margin,
        ignore_index=ignore_index,
        early_stop=early_stop,
        strict=strict,
        pictures=pictures,
        proof=proof,
        progress=progress,
        thresholds=thresholds,
        **unknown,
    )
    _patch([library], options)


@contextmanager
def audit(
    *,
    name: str | None = None,
    fix: bool = True,
    probes: bool = True,
    counter_attack: bool = True,
    target: Any = None,
    reject: int | Callable[[Any], Any] | None = None,
    margin: Callable[[Any, Any], Any] | None = None,
    ignore_index: int | None = None,
    early_stop: bool = False,
    strict: bool = False,
    pictures: bool = False,
    proof: bool = False,
    progress: bool = True,
    thresholds: _Thresholds = None,
    **unknown: NoReturn,
) -> Iterator[Audit]:
    """Watch the attacks of every supported library for one `with` block.

    The block gets an `Audit`, whose `report` has what was seen in that block alone.

    name: what the report calls the model, such as "ResNet-18, TRADES". By default, its class.
    fix: return the best point on the attack's path. False only watches.
    probes: run I1, I2, I6 and the counter-attack, which query the model.
    counter_attack: attack some of the survivors, to measure how far the accuracy is too high.
    target: the model that is really defended, when the attack runs on a surrogate.
    reject: the class index that means "rejected", or a function from the model's output to a score
        for each row, which rejects above 0. A rejected point is no success.
    margin: a function of `(output, y)` that says what a success is, for any output and any `y`. It
        gives a number for each sample, which is below zero where the attacker has won.
    ignore_index: in a segmentation, the label of the pixels that do not count.
    early_stop: spend no more model work on samples that are already broken.
    strict: raise our own errors instead of reporting them.
    pictures: keep pictures of a few inputs in the report, and so in its file and on its page.
    proof: keep every adversarial example for `save_proof`, and not only the first 32 MB.
    progress: show on stderr how far our checks are, once they have taken a few seconds.
    thresholds: overrides by name, such as {"tolerance": 0.02}.
    unknown: any other keyword is refused, with a list of these.
    """
    options = parse_options(
        name=name,
        fix=fix,
        probes=probes,
        counter_attack=counter_attack,
        target=target,
        reject=reject,
        margin=margin,
        ignore_index=ignore_index,
        early_stop=early_stop,
        strict=strict,
        pictures=pictures,
        proof=proof,
        progress=progress,
        thresholds=thresholds,
        **unknown,
    )
    scope = Scope(Session(), dict.fromkeys(integrations(), options), threading.get_ident())
    _sessions.append(scope.session)
    try:
        REGISTRY.open_audit(scope)
        yield Audit(scope.session)
    finally:
        REGISTRY.close_audit(scope)


@overload
def watch(function: Function, **stated: Any) -> Function: ...
@overload
def watch(**stated: Any) -> Callable[[Function], Function]: ...
def watch(  # type: ignore[misc]
    function: Any = None,
    *,
    eps: Any = None,
    norm: str | float | None = None,
    bounds: tuple[float | None, float | None] | None = None,
    model: Any = None,
    feasible: Callable[[Any, Any], Any] | None = None,
) -> Any:
    """Watch a hand-written attack, such as `pgd(model, x, y, eps)`.

    It may return the points, the perturbation, or only counts. It takes the options of the
    current `audit` or `patch_all`, or else the defaults. What is not stated here is inferred.

    function: the attack. Leave it out to get a decorator, as in `@watch(eps=8 / 255)`.
    eps: the radius of the ball in the units of the attack's inputs, as a number or a tensor.
    norm: "Linf", "L2", "L1" or "L0".
    bounds: the range (low, high) of the attack's inputs. An edge that is None is open.
    model: the defended model that the program scores, if that is not what the attack queries.
    feasible: for a bound that is no Lp ball, a function from the clean inputs and the points, both
        of shape (n, ...), to whether each point keeps to it, shape (n,).
    """
    stated = parse_threat(eps, norm, bounds, feasible)
    if model is not None and not callable(model):
        raise TypeError(f"model must map inputs to class scores, and got {type(model).__name__}")
    if function is None:
        return functools.partial(
            watch, eps=eps, norm=norm, bounds=bounds, model=model, feasible=feasible
        )
    if not callable(function):
        raise TypeError(f"watch decorates an attack function, not {function!r}")

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        from ..core.restoring import restoring  # These import torch.
        from ..handwritten.named import run_watched
        from .module_calls import hooked

        watching = REGISTRY.innermost()
        if watching is None:
            _summarise_at_exit()
            watching = (REGISTRY.process.session, Options())
        with restoring(), hooked():
            return run_watched(function, args, kwargs, watching, stated, model)

    return never_rewritten(watched)


def unpatch_all() -> None:
    """Restore every name that was replaced. What was seen stays in `report()`."""
    REGISTRY.release_all()


def status() -> dict[str, Status]:
    """Return the state of each library.

    It is "absent", "pending", "patched", "untested version" or "failed". A library is pending if
    it is installed, but not yet both watched and imported.
    """
    installations = REGISTRY.installations
    return {
        name: status_of(integration, installations.get(name))
        for name, integration in integrations().items()
    }


def report() -> Report:
    """Return all that this process has seen so far, `audit` blocks included."""
    return report_of(*_sessions)


def reset() -> None:
    """Forget what has been seen, and free its memory. What is patched stays patched.

    A finished `audit` block's handle keeps its report, and so does `ioaf run`.
    """
    global _seen_before_reset
    with LOCK:
        _seen_before_reset |= any(session.calls for session in _sessions)
        _sessions[1:] = [scope.session for scope in REGISTRY.audits]
        forgotten = _sessions[1:] if REGISTRY.under_ioaf_run else _sessions
        for session in forgotten:
            session.clear()


def _patch(libraries: Iterable[str], options: Options) -> None:
    REGISTRY.watch(dict.fromkeys(libraries, options))
    _summarise_at_exit()


def _summarise_at_exit() -> None:
    if not REGISTRY.under_ioaf_run:
        summary.arrange(REGISTRY.process.session, _expects_attacks)
        notebook.arrange(lambda: _sessions)


def _expects_attacks() -> bool:
    """Return whether the summary should say that `patch_all` has seen no attack."""
    saw_any = _seen_before_reset or any(session.calls for session in _sessions)
    return bool(REGISTRY.process.options) and not saw_any
