"""Times the work on reports of many evaluations: `python benchmarks/large_reports.py`.

The evaluations are made up by tests/many_evaluations.py, so no attack runs.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import record

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import many_evaluations

COUNTS = [150, 600, 2400]
SAMPLES = 100
STUDIES = ["models", "values of eps", "attacks", "seeds", "shards"]
OPERATIONS = ["make", "save", "load", "combine", "compare", "text", "LaTeX", "page"]
# The time for each evaluation should grow by no more than this, from the first count to the last.
MOST_GROWTH = 2

TABLE = record.Table(
    "Seconds for a report of many evaluations",
    f"Each cell has the CPU seconds of one run. The evaluations are made up, and have {SAMPLES} "
    "samples each. The first column says in what they differ. Unless that is the model or the "
    "shard, they have the same model and samples, and so share their adversarial examples. `make` "
    "builds the `Report`, and `combine` joins one report for each evaluation. `compare` is `ioaf "
    "compare` of the file with itself, which loads it twice. `text` is `str(report)`, `LaTeX` "
    "includes the paragraph, and `page` is the HTML.",
    ["different", "evaluations", *OPERATIONS],
)


def seconds_by_operation(study, count):
    evaluations = many_evaluations.evaluations_of(study, count, SAMPLES)
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        operations = many_evaluations.operations(evaluations, Path(folder))
        for name in OPERATIONS:
            start = time.process_time()
            operations[name]()
            seconds[name] = time.process_time() - start
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", nargs="+", type=int, default=COUNTS)
    parser.add_argument("--studies", nargs="+", choices=many_evaluations.STUDIES, default=STUDIES)
    options = record.parse_options(parser)
    results = record.Results("large_reports", "Large reports", options)
    for study in options.studies:
        seconds_per_evaluation = []
        for count in options.counts:
            seconds = seconds_by_operation(study, count)
            cells = [f"{value:.2f}" for value in seconds.values()]
            results.add_row(TABLE, [study, f"{count:,}", *cells])
            seconds_per_evaluation.append(sum(seconds.values()) / count)
        growth = seconds_per_evaluation[-1] / seconds_per_evaluation[0]
        span = f"{options.counts[-1]:,} against {options.counts[0]:,}"
        results.add_figure(f"Time for each evaluation, {span} {study}", f"{growth:.2f} times")
        results.check_target(f"linear time: {study}", is_met=growth <= MOST_GROWTH)
    results.finish()


if __name__ == "__main__":
    main()
