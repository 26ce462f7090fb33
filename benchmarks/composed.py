"""Measures how `ioaf run` reads random evaluation loops: `python benchmarks/composed.py`.

tests/composing writes each loop as a script with a hand-written attack, and knows its true accuracy
and threat model. Each loop that we do not get right is printed with its parts and our report.

The default seeds are held out, and serve only to measure. Develop on others, as with `--seeds 1 2`,
and keep those below 100.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import record

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import composing

MEANINGS = {
    "right": "We report the loop's own accuracy.",
    "none": "We report no accuracy.",
    "wrong": "We report a wrong accuracy, norm or eps, or a false `invalid`.",
    "vanished": "The loop takes gradients, and yet has no evaluation.",
}
TABLE = record.Table(
    "Randomly composed evaluation loops",
    "The loops are written at random, from seeds that our rules were not developed on. They vary "
    "the data, the head, the attack, restarts, skipped samples, the scoring and how the figure is "
    "stated, and their variables have misleading names. Each has 6 or 12 samples, where a chance "
    "match is likeliest. Each loop has one of the first four outcomes.",
    ["outcome", "loops", "share"],
)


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


def add_totals(results, judgements):
    outcomes = [judgement.outcome for judgement in judgements]
    totals = {MEANINGS[outcome]: outcomes.count(outcome) for outcome in composing.OUTCOMES}
    totals["We report the true norm and eps."] = sum(
        judgement.has_true_eps for judgement in judgements
    )
    for name, total in totals.items():
        results.add_row(TABLE, [name, total, f"{total / len(judgements):.1%}"])
    results.add_figure("Loops", f"{len(judgements):,}")


def measure(results, root, seeds, numbers):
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
    add_totals(results, all_judgements)
    results.add_figure("Evaluations that belong to no loop", unplaced_count)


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
    options = record.parse_options(parser)
    numbers = sorted(set(options.only or range(options.loops)))
    if not numbers:
        parser.error("--loops must be at least 1")
    results = record.Results("composed", "Hand-written evaluations", options)
    with tempfile.TemporaryDirectory() as temporary:
        measure(results, options.keep or Path(temporary), options.seeds, numbers)
    results.finish()


if __name__ == "__main__":
    main()
