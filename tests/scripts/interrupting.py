"""Lets a signal handler's timeout arrive at every call that the product makes, one at a time.

A real timer hits these moments by chance. Here a trace function sends the signal, so that each run
visits them all.
"""

import _signal
import inspect
import json
import os
import signal
import sys
from contextlib import contextmanager

import torch
from torch import nn

import ioaf_adapters as ioaf

PRODUCT = os.path.dirname(ioaf.__file__)
EPS = 0.05
KEPT = []  # As a notebook does, we keep each exception, and so the frames that it has ended.


class Timeout(TimeoutError, RuntimeError):
    """Programs derive their timeouts from either class, and a guard of ours may catch either."""


def give_up(*_):
    raise Timeout


def is_ours(code):
    return code.co_filename.startswith(PRODUCT)


class Interrupter:
    """Sends the signal at the first call that it has not interrupted before."""

    def __init__(self):
        self.passed = set()
        self.count = 0
        self.place = None

    def __call__(self, frame, event, argument):
        caller = frame.f_back
        call = (id(caller.f_code), caller.f_lasti, id(frame.f_code))
        if call in self.passed:
            return
        # A trace function is also called when a generator is closed, where no signal is handled.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_generator or not (is_ours(frame.f_code) or is_ours(caller.f_code)):
            self.passed.add(call)
        elif _signal.getsignal(signal.SIGUSR1) is give_up:  # Otherwise it is being held back.
            self.passed.add(call)
            self.count += 1
            self.place = f"{caller.f_code.co_filename}:{caller.f_lineno} > {frame.f_code.co_name}"
            signal.raise_signal(signal.SIGUSR1)


@contextmanager
def collecting_excused_errors():
    """Python drops an exception that is raised in a finaliser. That excuses none of our own."""
    excused = []

    def note(unraisable):
        code = getattr(unraisable.object, "__code__", None)
        if code is None or not is_ours(code):
            excused.append(unraisable.exc_type)

    sys.unraisablehook = note
    try:
        yield excused
    finally:
        sys.unraisablehook = sys.__unraisablehook__


def interrupt_everywhere(work):
    """Return how often `work` was interrupted, and the places whose timeout did not leave it."""
    interrupter = Interrupter()
    lost = []
    signal.signal(signal.SIGUSR1, give_up)
    while True:
        interrupter.place = None
        with collecting_excused_errors() as excused:
            try:
                sys.settrace(interrupter)  # Python unsets it when it raises.
                work()
            except Timeout as timeout:
                KEPT.append(timeout)
                continue
            finally:
                sys.settrace(None)
        if interrupter.place is None:
            return interrupter.count, lost
        if Timeout not in excused:
            lost.append(interrupter.place)


def task(seed):
    """Return a model, inputs and the labels that the model predicts."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 24), nn.ReLU(), nn.Linear(24, 10)).eval()
    model[1].bias.data = -model[1].weight.data.sum(1) / 2
    x = torch.rand(12 + seed, 3, 4, 4)
    return model, x, model(x).argmax(1)


def by_hand(model, x, y):
    points = x.clone()
    for _ in range(3):
        points.requires_grad_()
        (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(points), y), points)
        points = points.detach() + EPS / 2 * gradient.sign()
        points = (x + (points - x).clamp(-EPS, EPS)).clamp(0, 1)
    return points


def by_library(model, x, y):
    import foolbox

    attack = foolbox.attacks.LinfPGD(abs_stepsize=EPS / 2, steps=3, random_start=False)
    return attack(foolbox.PyTorchModel(model, bounds=(0, 1), device="cpu"), x, y, epsilons=EPS)[1]


def accuracy_under(attack, model, x, y):
    points = attack(model, x, y)
    return (model(points).argmax(1) == y).float().mean().item()


def interrupt_and_go_on(attack):
    """Interrupt the attack on one model everywhere, and then let it attack another in peace."""
    interrupted_task = task(0)
    accuracy_under(attack, *interrupted_task)  # An import that is interrupted is Python's matter.
    count, lost = interrupt_everywhere(lambda: accuracy_under(attack, *interrupted_task))
    return {
        "count": count,
        "lost": lost,
        "is_grad_enabled": torch.is_grad_enabled(),
        "accuracy": accuracy_under(attack, *interrupted_task),
        "later_accuracy": accuracy_under(attack, *task(1)),
    }


def main(name, report=None):
    """With the path of a `report`, attack in an audit. Otherwise the script is for `ioaf run`."""
    attack = {"by_hand": by_hand, "by_library": by_library, "watched": ioaf.watch(by_hand)}[name]
    if report is None:
        return interrupt_and_go_on(attack)
    with ioaf.audit(probes=False) as run:
        outcome = interrupt_and_go_on(attack)
    run.report.save(report)
    return outcome


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])))
