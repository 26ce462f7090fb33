"""What each attack of Torchattacks is, beyond what its attributes tell."""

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
class Kind:
    """`p` is None if unknown, and `eps` names the attribute that holds the bound, if any.

    `strays`: it queries resized, dimmed or noisy copies, and not only its iterates.
    `takes_targets`: in a targeted mode, it aims at the labels that it is given.
    """

    p: float | None = math.inf
    loss: losses.Loss | None = losses.CROSS_ENTROPY
    family: Family | None = None  # by default it follows from the number of steps
    eps: str | None = "eps"
    steps: str = "steps"
    minimal: bool = False
    aligned: bool = True
    strays: bool = False
    on_path_only: bool = False
    takes_targets: bool = False


_PATCHWISE = Kind(eps="max_epsilon", steps="num_iter_set", takes_targets=True)
_MINIMAL = Kind(2, losses.MARGIN, "minimum_norm", eps=None, minimal=True)
_BLACK_BOX = Kind(loss=None, family="black_box")
_SMOOTHED = Kind(loss=losses.UNKNOWN, strays=True, on_path_only=True)
_KINDS = {
    **dict.fromkeys(("FGSM", "FFGSM", "RFGSM", "BIM", "PGD", "EOTPGD", "UPGD", "APGD"), Kind()),
    **dict.fromkeys(("MIFGSM", "NIFGSM", "VMIFGSM", "VNIFGSM"), Kind()),
    **dict.fromkeys(("DIFGSM", "TIFGSM"), Kind(strays=True, on_path_only=True)),
    **dict.fromkeys(("TPGD", "Jitter"), Kind(loss=losses.UNKNOWN)),
    **dict.fromkeys(("PIFGSM", "PIFGSMPP"), _PATCHWISE),
    **dict.fromkeys(("EADL1", "EADEN"), replace(_MINIMAL, p=1, loss=losses.HINGE)),
    "PGDL2": Kind(p=2),
    "APGDT": Kind(loss=losses.TARGETED_DLR),
    "SINIFGSM": Kind(strays=True),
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
_PASSING = {
    "VANILA": "it returns its inputs",
    "GN": "it adds Gaussian noise, with no Lp bound and no query",
    "LGV": "it attacks copies of the model that it trains itself",
}
_NAMED_LOSSES = {"ce": losses.CROSS_ENTROPY, "dlr": losses.DLR, "margin": losses.HINGE}


def members(attack: Any) -> list[Any]:
    """The attacks that an ensemble runs, or the attack itself."""
    if reading.is_stock(attack, "forward", "torchattacks"):
        inner = vars(attack).get("_autoattack", vars(attack).get("autoattack"))
        if inner is not None:
            return members(inner)
        if reading.known_as(attack, "torchattacks", {"MultiAttack": True}):
            return [each for member in attack.attacks for each in members(member)]
    return [attack]


def kind_of(attack: Any) -> Kind:
    known = reading.known_as(attack, "torchattacks", _KINDS)
    if reading.is_stock(attack, "forward", "torchattacks"):
        if reason := reading.known_as(attack, "torchattacks", _PASSING):
            raise NotCovered(reason)
        if known:
            return known
    if known and (known.minimal or known.p == 0):
        return replace(known, family="observed", loss=None, aligned=False)
    eps = next((name for name in ("eps", "epsilon", "max_epsilon") if hasattr(attack, name)), None)
    if eps is None:
        raise NotCovered("it has no eps attribute, so its threat model is not known")
    return Kind(None, None, "observed", eps, aligned=False)


def step_names(attack: Any) -> tuple[str, ...]:
    kind = reading.known_as(attack, "torchattacks", _KINDS) or Kind()
    return tuple(name for name in (kind.steps, "max_iterations") if hasattr(attack, name))


def is_targeted(attack: Any) -> bool:
    return bool(vars(attack).get("_targeted", vars(attack).get("targeted")))


def model_of(attack: Any) -> Any:
    return unwrapped(attack.model)


def method_of(attack: Any) -> Method:
    kind = kind_of(attack)
    sweeps = hasattr(attack, "n_target_classes") and getattr(attack, "multi_targeted", True)
    classes = attack.n_target_classes + 1 if sweeps else 2
    if kind.family:
        unbounded = kind.minimal and kind.eps != "gamma"
        method = Method(kind.family, kind.loss, aligned=kind.aligned, classes=classes)
        return replace(method, unbounded=unbounded)
    loss = kind.loss
    if hasattr(attack, "loss"):
        known = isinstance(attack.loss, str) and not (is_targeted(attack) and attack.loss == "dlr")
        loss = _NAMED_LOSSES.get(attack.loss, losses.UNKNOWN) if known else losses.UNKNOWN
    steps = getattr(attack, kind.steps, 1), getattr(attack, "alpha", None)
    return Method(
        stepping(steps[0]),
        loss,
        _rerun(attack, kind),
        averaged=getattr(attack, "eot_iter", getattr(attack, "m", 1)),
        skipped=getattr(attack, "N", 0),
        on_path_only=kind.on_path_only,
        reach=reading.reach(*steps),
        step=reading.fixed_step(*steps),
        classes=classes,
    )


def logits(attack: Any, points: Tensor) -> Tensor:
    return getattr(attack, "get_logits", model_of(attack))(points)


def _rerun(attack: Any, kind: Kind) -> Rerun:
    """The random start is drawn before the first gradient, so the bound is lifted only then."""
    name = kind.eps or "eps"

    def rerun(threat: Threat, goal: Goal, visit: Visit) -> Tensor:
        growth = threat.largest_eps / float(as_tensor(getattr(attack, name)).max())
        lifted = {name: threat.eps}
        if hasattr(attack, "alpha"):
            lifted["alpha"] = attack.alpha * growth
        if hasattr(attack, "beta"):  # the radius of VMIFGSM's noise, as a multiple of eps
            lifted["beta"] = attack.beta / growth

        def query(points: Tensor, *_: Any) -> Tensor:
            if points.requires_grad:
                vars(copy).update(lifted)
            visit(points, points.requires_grad and not kind.strays)
            return logits(attack, points)

        def attack_single_run(*args: Any) -> Any:
            vars(copy).update(eps=attack.eps)
            return type(attack).attack_single_run(copy, *args)

        copy = reading.shallow_copy(
            attack,
            n_restarts=1,
            model=ModelProxy(model_of(attack), lambda _, points: query(points)),
            get_logits=query,
            get_target_label=lambda *_: goal.labels,
            _get_target_label=lambda *_: goal.labels,
            attack_single_run=attack_single_run,
            **(lifted if kind is _PATCHWISE else {}),
        )
        if goal.targeted and not kind.takes_targets:
            return copy.forward(threat.clean, Goal.predicted(query(threat.clean)))
        return copy.forward(threat.clean, goal.labels)

    return rerun
