"""The choices that make up a loop. A value that is listed twice is drawn twice as often."""

PARTS = {
    # The samples, and how they come in batches.
    "data": ["digits", "digits", "random images", "table"],
    "entry": ["loader", "split", "index", "whole"],
    "space": ["pixels", "pixels", "normalised on the way", "normalised by the loader"],
    # The model. The head is what lies between the module's output and the class scores.
    "model": ["plain", "plain", "checkpoint", "ensemble"],
    "call": ["plain"] * 5 + ["forward"],
    "head": ["none"] * 5 + ["slice", "index list", "prior", "temperature"] + ["zero-shot"] * 2,
    # The attack.
    "form": ["function", "function", "method", "inline"],
    "gradient": ["backward", "grad", "helper", "func", "per class", "none"],
    "query": ["plain", "plain", "noisy", "scaled", "tiled", "purified", "shifted", "inner attack"],
    "step": ["Linf", "Linf", "L2", "numpy", "single"],
    "start": ["clean", "random"],
    "result": ["point", "perturbation", "tuple"],
    "restarts": ["none", "none", "survivors", "flags", "kept"],
    # How the results are scored, and how the program states its figure.
    "skip": [False, False, True],
    "scoring": ["plain"] * 2
    + ["graph", "at the end", "predictions collected", "other model", "defence", "rounded"],
    "metric": ["top-1"] * 4 + ["top-k", "vote", "mean", "errors"],
    "comparison": ["torch", "torch", "numpy", "python"],
    "statement": ["share", "percentage"] * 2 + ["count", "logged", "error rate", "returned"],
    "clean accuracy": ["none"] * 3 + ["first", "in each batch", "last"],
}


def choose(rng):
    """Draw each part independently, and then replace the choices that do not go together."""
    parts = {name: rng.choice(values) for name, values in PARTS.items()}
    if parts["gradient"] in ("none", "per class") or parts["step"] == "single":
        parts["query"] = "plain"
    if parts["gradient"] == "func":  # torch.func supports neither of these
        parts["model"] = parts["model"].replace("checkpoint", "plain")
        parts["query"] = parts["query"].replace("inner attack", "plain")
    if parts["gradient"] == "none":
        parts["step"] = "Linf"
    if parts["restarts"] != "none":
        parts["start"] = "random"
        parts["scoring"] = rng.choice(["plain", "graph"])
    return parts


def threat_model(parts):
    """Return the norm, and the eps in pixels, at which the attack breaks only some samples."""
    is_digits = parts["data"] == "digits"
    if parts["step"] == "L2":
        return "L2", 1.5 if is_digits else 0.25
    return "Linf", 0.12 if is_digits else 0.04
