"""What we know about each attack of Torchattacks, beyond what its attributes tell.

`_KINDS` lists the attacks that we cover, and `_NOT_COVERED` those that run untouched. A subclass
takes the row of its nearest ancestor. If it has its own `forward`, it is "observed": we then learn
its family and loss from its queries. The adapter and its taps read attacks through this module.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ...core import Goal, Threat, as_tensor, losses
from ...recording import Family, Method, Rerun, Visit, stepping
from .. import reading
from ..hooks import NotCovered
from ..interceptor import ModelProxy, unwrapped


@dataclass(frozen=True)
class TorchattacksKind:
    """What we know about a class of attack.

    Attributes:
        p: Its norm unless it has an attribute `norm`, or None if that is unknown.
        loss: Its loss unless it has an attribute `loss`, or None if it follows none that we know.
        family: How it searches. If None, this follows from its number of steps.
        eps: The attribute that holds its bound, or None if it has no bound.
        steps: The attribute that holds its number of steps.
        minimal: Whether it looks for the closest adversarial example.
        aligned: Whether a query with one row per sample has the samples in order.
        queries_copies: Whether it queries resized, dimmed or noisy copies of its iterates.
        on_path_only: Whether a query's loss counts only if the query could be a result.
        takes_targets: Whether, in a targeted mode, it aims at the labels that it is given.
    """

    p: float | None = math.inf
    loss: losses.Loss | None = losses.CROSS_ENTROPY
    family: Family | None = None
    eps: str | None = "eps"
    steps: str = "steps"
    minimal: bool = False
    aligned: bool = True
    queries_copies: bool = False
    on_path_only: bool = False
    takes_targets: bool = False


_PATCHWISE = TorchattacksKind(eps="max_epsilon", steps="num_iter_set", takes_targets=True)
_MINIMAL = TorchattacksKind(p=2, loss=losses.MARGIN, family="minimum_norm", eps=None, minimal=True)
_BLACK_BOX = TorchattacksKind(loss=None, family="black_box")
_SMOOTHED = TorchattacksKind(loss=losses.UNKNOWN, queries_copies=True, on_path_only=True)
_KINDS = {
    **dict.fromkeys(
        ("FGSM", "FFGSM", "RFGSM", "BIM", "PGD", "EOTPGD", "UPGD", "APGD"), TorchattacksKind()
    ),
    **dict.fromkeys(("MIFGSM", "NIFGSM", "VMIFGSM", "VNIFGSM"), TorchattacksKind()),
    **dict.fromkeys(("DIFGSM", "TIFGSM"), TorchattacksKind(queries_copies=True, on_path_only=True)),
    **dict.fromkeys(("TPGD", "Jitter"), TorchattacksKind(loss=losses.UNKNOWN)),
    **dict.fromkeys(("PIFGSM", "PIFGSMPP"), _PATCHWISE),
    **dict.fromkeys(("EADL1", "EADEN"), replace(_MINIMAL, p=1, loss=losses.HINGE)),
    "PGDL2": TorchattacksKind(p=2),
    "APGDT": TorchattacksKind(loss=losses.TARGETED_DLR),
    "SINIFGSM": TorchattacksKind(queries_copies=True),
    "PGDRS": _SMOOTHED,
    "PGDRSL2": replace(_SMOOTHED, p=2),
    "CW": replace(_MINIMAL, loss=losses.HINGE),
    "DeepFool": replace(_MINIMAL, aligned=False),
    "SparseFool": replace(_MINIMAL, p=0, aligned=False),
    "JSMA": replace(_MINIMAL, p=0, aligned=False, eps="gamma"),
    "FAB": replace(_MINIMAL, eps="eps"),
    "Square": _BLACK_BOX,
    "SPSA": replace(_BLACK_BOX, aligned=False, takes_targets=True),
    "OnePixel": replace(_BLACK_BOX, p=0, aligned=False, eps="pixels"),
    "Pixle": replace(_BLACK_BOX, p=0, aligned=False, eps=None, minimal=True),
}
_NOT_COVERED = {
    "VANILA": "it returns its inputs",
    "GN": "it adds Gaussian noise, with no Lp bound and no query",
    "LGV": "it attacks copies of the model that it trains itself",
}
_NAMED_LOSSES = {"ce": losses.CROSS_ENTROPY, "dlr": losses.DLR, "margin": losses.HINGE}


def members_of(attack: Any) -> list[Any]:
    """Return the attacks that an ensemble runs. Any other attack is its own only member."""
    if reading.is_stock(attack, "forward", "torchattacks"):
        # AutoAttack holds a MultiAttack, under a name that differs between releases.
        inner = vars(attack).get("_autoattack", vars(attack).get("autoattack"))
        if inner is not None:
            return members_of(inner)
        if reading.is_a(attack, "torchattacks", "MultiAttack"):
            return [member for listed in attack.attacks for member in members_of(listed)]
    return [attack]


def kind_of(attack: Any) -> TorchattacksKind:
    """Return what we know about the attack, or raise `NotCovered`."""
    known = reading.known_as(attack, "torchattacks", _KINDS)
    if reading.is_stock(attack, "forward", "torchattacks"):
        reason = reading.known_as(attack, "torchattacks", _NOT_COVERED)
        if reason:
            raise NotCovered(reason)
        if known:
            return known
    if known and (known.minimal or known.p == 0):
        return replace(known, family="observed", loss=None, aligned=False)
    for name in ("eps", "epsilon", "max_epsilon"):
        if hasattr(attack, name):
            return TorchattacksKind(p=None, loss=None, family="observed", eps=name, aligned=False)
    raise NotCovered("it has no eps attribute, so its threat model is not known")


def step_names(attack: Any) -> tuple[str, ...]:
    """Return the names of the attributes that hold the attack's number of steps."""
    kind = reading.known_as(attack, "torchattacks", _KINDS) or TorchattacksKind()
    return tuple(name for name in (kind.steps, "max_iterations") if hasattr(attack, name))


def is_targeted(attack: Any) -> bool:
    """Return whether the attack is in a targeted mode. Old releases keep that in `_targeted`."""
    return bool(vars(attack).get("_targeted", vars(attack).get("targeted")))


def model_of(attack: Any) -> Any:
    """Return the user's model, and never the proxy that the attack gets during a call."""
    return unwrapped(attack.model)


def logits(attack: Any, points: Tensor) -> Tensor:
    """Score points in [0, 1] as the attack does. Old releases have no `get_logits`."""
    return getattr(attack, "get_logits", model_of(attack))(points)


def method_of(attack: Any) -> Method:
    """Return how the attack searches."""
    kind = kind_of(attack)
    classes = 2
    if hasattr(attack, "n_target_classes") and getattr(attack, "multi_targeted", True):
        classes = attack.n_target_classes + 1
    if kind.family:
        unbounded = kind.minimal and kind.eps != "gamma"  # JSMA stops at its bound.
        return Method(
            kind.family, kind.loss, aligned=kind.aligned, unbounded=unbounded, classes=classes
        )
    steps = getattr(attack, kind.steps, 1)
    step_size = getattr(attack, "alpha", None)
    return Method(
        stepping(steps),
        _loss(attack, kind),
        _rerun(attack, kind),
        # EOT averages over `eot_iter` draws, and SINIFGSM over `m` scales.
        averaged=getattr(attack, "eot_iter", getattr(attack, "m", 1)),
        # After each step, VMIFGSM and VNIFGSM take gradients at `N` neighbours.
        skipped=getattr(attack, "N", 0),
        on_path_only=kind.on_path_only,
        reach=reading.reach(steps, step_size),
        step=reading.fixed_step(steps, step_size),
        classes=classes,
    )


def _loss(attack: Any, kind: TorchattacksKind) -> losses.Loss | None:
    if not hasattr(attack, "loss"):
        return kind.loss
    if not isinstance(attack.loss, str) or (is_targeted(attack) and attack.loss == "dlr"):
        return losses.UNKNOWN
    return _NAMED_LOSSES.get(attack.loss, losses.UNKNOWN)


def _rerun(attack: Any, kind: TorchattacksKind) -> Rerun:
    """Return a function that runs a copy of the attack in a larger ball.

    The random start must not grow with the ball. It is drawn before the first gradient, so the
    copy keeps its old settings until then.
    """

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        enlarged = _enlarged_settings(attack, kind, threat)

        def query(points: Tensor, *_: Any) -> Tensor:
            if points.requires_grad:
                vars(copy).update(enlarged)
            visit(points, points.requires_grad and not kind.queries_copies)
            return logits(attack, points)

        def attack_single_run(*args: Any) -> Any:
            vars(copy).update(eps=attack.eps)  # APGD draws a new start for each run.
            return type(attack).attack_single_run(copy, *args)

        copy = reading.shallow_copy(
            attack,
            n_restarts=1,
            model=ModelProxy(model_of(attack), lambda _, points: query(points)),
            get_logits=query,
            get_target_label=lambda *_: goal.labels,
            _get_target_label=lambda *_: goal.labels,
            attack_single_run=attack_single_run,
        )
        if kind is _PATCHWISE:  # These work out their box and step before the first gradient.
            vars(copy).update(enlarged)
        if goal.targeted and not kind.takes_targets:
            return copy.forward(threat.clean, Goal.predicted(query(threat.clean)))
        return copy.forward(threat.clean, goal.labels)

    return rerun


def _enlarged_settings(attack: Any, kind: TorchattacksKind, threat: Threat) -> dict[str, Any]:
    """Return the settings that change with the ball, with their values for the threat's ball."""
    eps_name = kind.eps or "eps"
    growth = threat.largest_eps / float(as_tensor(getattr(attack, eps_name)).max())
    settings = {eps_name: threat.eps}
    if hasattr(attack, "alpha"):
        settings["alpha"] = attack.alpha * growth
    if hasattr(attack, "beta"):  # This is the radius of VMIFGSM's noise, as a multiple of eps.
        settings["beta"] = attack.beta / growth
    return settings
