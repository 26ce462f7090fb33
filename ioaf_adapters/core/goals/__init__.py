"""Says what counts as a success, and how close a model's output is to one.

Attacks, indicators and the recorder see a model's output only as a table of scores, with a row for
each sample, and ask a `Goal` what those scores mean. There are three kinds of goal:

- `classes.py`: `Goal` itself, for a classifier. The table holds the model's own class scores.
- `margin.py`: `MarginGoal`, for any output that the user's function `margin(output, y)` judges.
- `segmentation.py`: `PixelGoal`, for a class at each pixel.

For the last two, a `Criterion` in the model's `Readout` makes the table from the output and the
samples' `References`. So the rest of the package never handles such an output.
"""

from torch import Tensor

from ..scores import Criterion
from .classes import Goal
from .margin import BadMargin, MarginGoal, StatedMargin, Unjudged
from .segmentation import PixelGoal, Segmentation

__all__ = [
    "BadMargin",
    "Goal",
    "MarginGoal",
    "PixelGoal",
    "Segmentation",
    "StatedMargin",
    "Unjudged",
    "goal_under",
]


def goal_under(criterion: Criterion, inputs: Tensor) -> Goal:
    """Return the goal that reads this criterion's tables, for a batch of inputs."""
    if isinstance(criterion, Segmentation):
        return PixelGoal.on(inputs)
    return MarginGoal.on(inputs)
