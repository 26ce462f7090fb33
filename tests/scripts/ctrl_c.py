"""Attacks three batches, and presses Ctrl-C at chosen passes of the model or between the batches.

The arguments are the attack's name, the way of watching, and the plans as JSON. Each plan runs on a
line of output of its own. A plan may hold:

- "passes": the passes at which Ctrl-C is pressed, counted from the end of the first attack;
- "between": whether it is also pressed in the program's own code, after the first batch;
- "handler": whether the program has a handler of its own;
- "pause": the seconds that seem to go by before each press;
- "attack" and "watching": others than those of the arguments;
- "options": those of `audit` or `patch_all`.
"""

import json
import os
import signal
import sys
import weakref
from contextlib import nullcontext

import torch
from interrupting import by_hand, by_library, task
from torch import nn

import ioaf_adapters as ioaf
from ioaf_adapters.core import skipping

BATCH_SIZE = 4
LISTENERS = weakref.WeakKeyDictionary()  # Our isolation does not undo what these do.
ATTACKS = {"by_library": by_library, "by_hand": by_hand, "watched": ioaf.watch(by_hand)}
PASSES_OF_ATTACK = {"by_library": 4, "by_hand": 3, "watched": 3}


class Counting(nn.Module):
    """Changes a buffer at each pass, which we have to undo."""

    def __init__(self, network):
        super().__init__()
        self.network = network
        self.register_buffer("passes", torch.zeros(()))
        self.eval()

    def forward(self, points):
        LISTENERS[self]()
        self.passes += 1
        return self.network(points)


class Keyboard:
    def __init__(self):
        self.now = 0.0

    def press(self, pause):
        self.now += pause
        os.kill(os.getpid(), signal.SIGINT)


def attack_batches(name, plan, keyboard):
    network, x, y = task(0)
    model = Counting(network)
    outcome = {"results": [], "handled": 0, "stopped": False, "all_passes": 0}

    def before_pass():
        outcome["all_passes"] += 1
        number = outcome["all_passes"] - PASSES_OF_ATTACK[name]
        for _ in range(plan.get("passes", []).count(number)):
            keyboard.press(plan.get("pause", 0))

    def handle(*_):
        outcome["handled"] += 1

    LISTENERS[model] = before_pass
    handler = handle if plan.get("handler") else signal.default_int_handler
    signal.signal(signal.SIGINT, handler)
    try:
        for clean, labels in zip(x.split(BATCH_SIZE), y.split(BATCH_SIZE), strict=True):
            points = ATTACKS[name](model, clean, labels)
            correct = int((model(points).argmax(1) == labels).sum())
            outcome["results"].append([correct, float(points.sum())])
            if plan.get("between"):
                keyboard.press(plan.get("pause", 0))
    except KeyboardInterrupt:
        outcome["stopped"] = True
    correct = sum(count for count, _ in outcome["results"])
    print(f"accuracy {correct / len(x):.2%}", file=sys.stderr)  # `ioaf run` looks for this.
    assert signal.getsignal(signal.SIGINT) is handler
    outcome["state"] = [float(model.passes), float(torch.rand(1))]
    return outcome


def main(name, watching, plans):
    keyboard = Keyboard()
    skipping.monotonic = lambda: keyboard.now
    for plan in json.loads(plans):
        keyboard.now += 1000
        way = plan.get("watching", watching)
        options = {"strict": True, "fix": False, "progress": False} | plan.get("options", {})
        ioaf.reset()
        if way == "patch_all":
            ioaf.patch_all(**options)
        with ioaf.audit(**options) if way == "audit" else nullcontext():
            outcome = attack_batches(plan.get("attack", name), plan, keyboard)
        if way in ("audit", "patch_all"):
            outcome["evaluations"] = ioaf.report().to_dict()["evaluations"]
            ioaf.unpatch_all()
        print(json.dumps(outcome))
    ioaf.reset()


if __name__ == "__main__":
    main(*sys.argv[1:])
