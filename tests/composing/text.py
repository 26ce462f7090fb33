"""Indents lines of source text, and gives their variables random names."""

import re

# Any variable may be called any of these, so that a name says nothing about what it holds.
NAMES = """eps epsilon radius alpha steps x y X Y images labels adv delta data target grad noise
budget lr ε δ idx loss clean out pred best mask tmp a b c d e f g h batch inputs step iters norm
cfg args k m n p q r s t u v w z acc correct total logits output outputs preds probs feats model
scores err top1 res meter weights count""".split()  # noqa: SIM905


def indented(lines):
    return [f"    {line}" for line in lines]


def with_names(text, rng):
    """Replace each `$variable` in the text by a name that no other variable has."""
    variables = list(dict.fromkeys(re.findall(r"\$\w+", text)))
    names = dict(zip(variables, rng.sample(NAMES, len(variables)), strict=True))
    return re.sub(r"\$\w+", lambda match: names[match[0]], text)
