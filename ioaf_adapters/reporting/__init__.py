"""This package holds a report as plain data, judges it, stores it and shows it. It needs no torch.

- `data` defines an `Evaluation`, and `document` the public `Report`, which is a list of them.
- `verdicts` judges one evaluation, with `overstatement`, `lucky_draws`, `chance` and
  `likeliest_cause`. `proofs`, `comparisons` and `epochs` add what several evaluations show
  together. `shards` and `combine` join those of several processes. `candidates` spares them the
  comparison of every evaluation with every other.
- `segmentation` stores each image's pixels by class. `pixel_overstatement`, `lowest_miou` and
  `image_intervals` measure errors from those. `terms` has the words of each kind of task.
- `storage` writes and reads the JSON file. `migration` alone knows of earlier releases' files.
- `table` arranges the paper's table in `rows`, and `sections` lists what a report says. `terminal`
  and `html` only set those sections in type. `standing` says which verdicts stand where a stronger
  attack supersedes a weak one, `alerts` what no view may hide, and `signs` what a code means in
  words.
- `distances` and `sweeps` find the accuracy against eps. `eps_curves` plots it, and `curve_export`
  writes it for a paper.
"""

from .data import Accuracy, Check, Evaluation, Finding, IndicatorResult, Scalar, Step, Verdict
from .document import Report
from .indicators import BY_CODE, INDICATORS, Indicator
from .key import EvaluationKey
from .notices import describe_error, tell, warn
from .result import Result
from .storage import ReportError
from .thresholds import Thresholds
from .verdicts import with_findings
