"""Tells, before an attack runs, whether the program may train on its results.

We must not improve the points of an attack that is a part of adversarial training, or the program
would train another model than without us. The grouping of calls therefore asks `outlook_for` about
each call. Before the first step of a training, only the code that has yet to run shows it:

    for x, y in loader:
        adv = attack(x, y)            # We are here, and no weight has changed so far.
        train_step(model, adv, y)

So we follow the results from the attack's call through that code, in each function on the stack
(`flow`). For that we cut its bytecode into `statements`, look its names up (`scopes`), and ask what
each statement does (`effects`). A branch on a flag such as `train` or `phase == "train"` is taken
as it would be now. The first of these rules that fits gives our `Doubt`:

- `TRAINED_ON`: the points reach a function that updates weights, or Lightning's `training_step`
  returns what they gave. Or they reach a `backward`, and weights are updated further on. Or a
  data set yields them while Keras' `fit` runs.
- `MAY_BE_TRAINED_ON`: they reach a `backward`, or a function that updates weights only if an
  argument says so, or they have passed a model on the way. Or they are put where we cannot follow
  them, such as a data set, a queue or a file, and weights are updated afterwards, by any thread.
- `MAY_STEER`: a figure of them reaches a function that updates weights, or a test or a scheduler
  while an existing optimiser is to go on. Or the attack runs within a package's `fit`.
- `OPTIMISER_WAITS`: the program has an optimiser that has never stepped, and puts the points where
  we cannot follow them. This holds for the first call only. A notebook's next cell is unknown, so
  there the first call needs only the optimiser, and the later ones that the points are collected.
"""

import inspect
import sys
import threading
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from enum import Enum
from types import FrameType

from ...core.bytecode.frames import stack_from
from ...core.origins import is_of_the_user
from ...reporting.notices import ipython
from ..identity import Site, is_go_between
from ..steps import STEPS, is_keras_optimiser, is_optimiser_of_weights
from .flow import Content, Flow, Follower, jumps
from .other_frameworks import is_fit_of_keras, is_keras_fitting
from .scopes import CodeScope, fields_of, package_of

_MOST_STACKS = 256  # We remember the outlooks of so many.


class Doubt(Enum):
    """A reason to leave a call's results alone.

    Each value completes the sentence "The call was not fixed, because".
    """

    TRAINED_ON = "the program goes on to train on the results"
    MAY_BE_TRAINED_ON = "the program passes the results on, and may train on them"
    MAY_STEER = "a training goes on afterwards, which the accuracy may steer"
    OPTIMISER_WAITS = "an optimiser has yet to step, so a training may be about to start"
    STEPS_BETWEEN = "an optimiser steps between the calls, and may train on the results"


@dataclass(frozen=True)
class Outlook:
    """What the program's code says will become of one call's results."""

    doubt: Doubt | None = None
    """The reason to leave them alone, if there is one."""
    updates: bool = False
    """Whether code that updates weights can still run, whatever it is given."""
    is_kept: bool = False
    """Whether code that we have not read may get the points."""

    @property
    def is_trained_on(self) -> bool:
        return self.doubt is Doubt.TRAINED_ON


@dataclass
class _ReadStack:
    """What we remember of a stack that we have read, for the further calls that have the same.

    `flows` has the flow in each frame, innermost first, and `later` is the outlook for such a call.
    `package` is the one whose code calls the attack. It is the user's, even if it is installed.
    """

    flows: list[Flow]
    package: str | None
    later: Outlook

    def still_holds(self, frames: list[FrameType]) -> bool:
        """Return whether each flag that we have relied on still selects the same branch."""
        for flow, frame in zip(self.flows, frames, strict=True):
            if flow.conditions:
                scope = CodeScope.of_frame(frame, self.package)
                if any(jumps(test, scope) != taken for test, taken in flow.conditions.items()):
                    return False
        return True


def outlook_for(
    site: Site, library: str, attack: str, known: dict[Hashable, _ReadStack]
) -> Outlook:
    """Return the outlook for the call that this thread is making at `site`.

    `library` and `attack` are the names of what it calls. We keep what we have read in `known`,
    which the caller passes again, so that each stack is read once.
    """
    frames = _callers(site, library, attack)
    stack = tuple((frame.f_code, frame.f_lasti) for frame in frames)
    reading = known.get(stack)
    if reading and reading.still_holds(frames):
        return reading.later
    at_site = (frame for frame in frames if frame.f_code.co_filename == site.path)
    package = next((package_of(frame.f_globals) for frame in at_site), None)
    scopes = [CodeScope.of_frame(frame, package) for frame in frames]
    flows = list(_flows(frames, scopes, attack, Content.POINTS))
    doubt = _doubt(flows, frames, attack)
    is_interactive = bool(ipython()) or hasattr(sys, "ps1")
    is_kept = is_interactive or any(flow.is_hidden for flow in flows)
    updates = any(flow.updates for flow in flows) or any(map(is_fit_of_keras, frames))
    optimisers = list(_optimisers_in(scopes))
    for optimiser in filter(is_keras_optimiser, optimisers):
        STEPS.follow(optimiser)
    later_doubt = doubt
    if not doubt and is_kept and not all(map(STEPS.has_stepped, optimisers)):
        doubt = Doubt.OPTIMISER_WAITS
        if is_interactive and any(flow.is_collected for flow in flows):
            later_doubt = doubt
    if len(known) >= _MOST_STACKS:
        known.clear()
    known[stack] = _ReadStack(flows, package, Outlook(later_doubt, updates, is_kept))
    return Outlook(doubt, updates, is_kept)


def _program_frames(innermost: FrameType | None) -> list[FrameType]:
    """Return a thread's frames, innermost first, without those that only pass a call on."""
    return [frame for frame in stack_from(innermost) if not is_go_between(frame)]


def _callers(site: Site, library: str, attack: str) -> list[FrameType]:
    """Return the frames that await the results, innermost first.

    We may notice a hand-written attack from within it, or only after it has returned.
    """
    frames = _program_frames(sys._getframe(1))
    if library != "handwritten":
        return frames
    for depth, frame in enumerate(frames):
        if (frame.f_code.co_filename, frame.f_lineno) == (site.path, site.line):
            is_attack_itself = attack in (frame.f_code.co_name, "inline loop")
            return frames[depth + 1 :] if is_attack_itself else frames[depth:]
    return []


def _flows(
    frames: list[FrameType], scopes: list[CodeScope], attack: str, content: Content
) -> Iterator[Flow]:
    """Yield the flow in each frame, if the innermost one's running call returns this content."""
    running: frozenset[str] = frozenset()
    flow = Flow(returned=content)
    for frame, scope in zip(frames, scopes, strict=True):
        flow = Follower(scope, attack, running).follow(frame.f_lasti, flow)
        if flow.returned and frame.f_code.co_name == "training_step":
            flow.reaches_training = Content.POINTS
        yield flow
        running |= {frame.f_code.co_name}


def _doubt(flows: list[Flow], frames: list[FrameType], attack: str) -> Doubt | None:
    """Apply the first three rules of this module's docstring."""
    reaches_training = max((flow.reaches_training for flow in flows), default=Content.NOTHING)
    is_differentiated = any(flow.is_differentiated for flow in flows)
    updates = any(flow.updates for flow in flows)
    if reaches_training is Content.POINTS or (is_differentiated and updates):
        return Doubt.TRAINED_ON
    if any(map(_gives_batches, flows, frames)) and is_keras_fitting():
        return Doubt.TRAINED_ON
    may_reach_training = reaches_training is Content.DERIVED
    if is_differentiated or may_reach_training or _is_hidden_before_update(flows, attack):
        return Doubt.MAY_BE_TRAINED_ON
    steers = any(flow.is_tested and flow.updates and flow.continues_training for flow in flows)
    if reaches_training or steers or any(map(_is_packages_fit, frames)):
        return Doubt.MAY_STEER
    return None


def _gives_batches(flow: Flow, frame: FrameType) -> bool:
    """Return whether the points come out of the user's generator, or are an item of a data set."""
    code = frame.f_code
    is_data = code.co_name == "__getitem__" or bool(code.co_flags & inspect.CO_GENERATOR)
    return is_data and flow.returned is Content.POINTS and is_of_the_user(code, frame.f_globals)


def _is_hidden_before_update(flows: list[Flow], attack: str) -> bool:
    """Return whether weights may be updated after we have lost sight of the results."""
    has_escaped = False
    for flow in flows:
        if flow.updates_after_hiding or (has_escaped and flow.updates):
            return True
        has_escaped |= flow.escapes
    if threading.current_thread() is not threading.main_thread():
        has_escaped |= any(flow.is_hidden for flow in flows)  # A pool hands its results over.
    return has_escaped and _other_thread_updates(attack)


def _other_thread_updates(attack: str) -> bool:
    """Return whether another thread may update weights. It runs, so we read no variable."""
    threads = sys._current_frames()
    del threads[threading.get_ident()]
    for frames in map(_program_frames, threads.values()):
        scopes = [CodeScope.of_frame(frame, None, with_variables=False) for frame in frames]
        if any(flow.updates for flow in _flows(frames, scopes, attack, Content.NOTHING)):
            return True
    return False


def _is_packages_fit(frame: FrameType) -> bool:
    """Return whether the frame is an installed package's training loop, such as `Trainer.fit`."""
    is_fit = frame.f_code.co_name in ("fit", "train")
    return is_fit and not is_of_the_user(frame.f_code, frame.f_globals)


def _optimisers_in(scopes: list[CodeScope]) -> Iterator[object]:
    """Yield the program's optimisers of weights.

    Only one that a variable on the stack leads to counts, and none that is merely still alive.
    """
    for scope in scopes:
        values = [*scope.variables.values(), *scope.globals.values()]
        values += [part for value in values for part in fields_of(value)]
        yield from filter(is_optimiser_of_weights, values)
