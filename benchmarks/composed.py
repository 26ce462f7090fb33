"""How `ioaf run` reads random hand-written loops: `python benchmarks/composed.py --seeds 1 2`.

The default seeds are held out, and serve only to measure. Develop on seeds below 100.
"""

import argparse
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import composing


def describe(evaluation):
    reported = evaluation["accuracy"]["reported"]
    accuracy = "none" if reported is None else f"{reported:.4f}"
    print(
        f"  reported: accuracy {accuracy}, {evaluation['norm']} eps={evaluation['eps']},",
        f"{evaluation['samples']} samples, {evaluation['verdict']}, at {evaluation['site']}",
    )
    if evaluation["reason"]:
        print(f"    reason: {evaluation['reason']}")
    for finding in evaluation["findings"]:
        print(f"    {finding['code']}: {finding['message']}")


def explain(judgement):
    loop = judgement.loop
    print(f"seed {loop.seed}, loop {loop.number}: {judgement.outcome}.")
    for mistake in dict.fromkeys(judgement.mistakes):
        print(f"  {mistake}")
    print("  parts:", ", ".join(f"{part}={value}" for part, value in loop.parts.items()))
    print(f"  true: accuracy {judgement.accuracy:.4f}, {loop.norm} eps={loop.eps}")
    for evaluation in judgement.evaluations:
        describe(evaluation)
    print(flush=True)


def print_totals(judgements):
    outcomes = [judgement.outcome for judgement in judgements]
    totals = {outcome: outcomes.count(outcome) for outcome in composing.OUTCOMES}
    totals["true eps"] = sum(judgement.has_true_eps for judgement in judgements)
    print(f"{'loops':10}{len(judgements):5}")
    for name, total in totals.items():
        print(f"{name:10}{total:5}{total / len(judgements):8.1%}")


def measure(root, seeds, numbers):
    all_judgements = []
    unplaced_count = 0
    for seed in seeds:
        folder = root / f"seed-{seed}"
        folder.mkdir(parents=True, exist_ok=True)
        loops = [composing.compose(seed, number) for number in numbers]
        judgements, unplaced = composing.run(folder, loops)
        for judgement in judgements:
            if judgement.outcome != "right":
                explain(judgement)
        for evaluation in unplaced:
            print(f"seed {seed}: an evaluation belongs to no loop.")
            describe(evaluation)
        all_judgements += judgements
        unplaced_count += len(unplaced)
    print_totals(all_judgements)
    if unplaced_count:
        print(f"Evaluations that belong to no loop: {unplaced_count}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=composing.HELD_OUT_SEEDS)
    parser.add_argument("--loops", type=int, default=composing.LOOPS_PER_SEED, help="for each seed")
    parser.add_argument(
        "--only", type=int, nargs="+", metavar="NUMBER", help="run just these loops"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="DIR", help="keep the scripts and reports here"
    )
    options = parser.parse_args()
    numbers = sorted(set(options.only or range(options.loops)))
    if not numbers:
        parser.error("--loops must be at least 1")
    with tempfile.TemporaryDirectory() as temporary:
        measure(options.keep or Path(temporary), options.seeds, numbers)


if __name__ == "__main__":
    main()
