"""Under `ioaf run`, each figure is the program's own, or is marked as ours, or is not given."""

import json
from fractions import Fraction

import numpy as np
import pytest
import torch
from drivers import findings
from running import SCRIPTS, ioaf_run, pattern_lines

pytestmark = pytest.mark.slow  # they share a run of every pattern

SCRIPT = SCRIPTS / "figures.py"
LINES = pattern_lines(SCRIPT)
CHECKED = [
    "a_product_with_class_embeddings",
    "texts_and_images_in_one_call_with_as_many_samples_as_classes",
    "inputs_that_resemble_a_gallery",
    "one_hot_labels_and_a_search_in_numpy",
    "a_slice_of_the_classes",
    "a_prior_on_the_classes",
    "forward_called_directly",
    "a_weak_attack_that_never_reaches_its_ball",
    "numpy_and_printed",
    "compared_in_place_and_printed",
    "python_numbers_and_a_logged_error_rate",
    "a_library_scored_in_torch",
]
NO_CLASSIFIERS = ["verification_by_a_distance", "a_regression_with_several_outputs"]


class Run:
    def __init__(self, folder, *arguments):
        self.folder = folder
        self.done, self.report = ioaf_run(folder, *arguments)
        assert self.done.returncode == 0, self.done.stderr[-3000:]
        self.truth = json.loads((folder / "truth.json").read_text())

    def evaluation(self, name):
        (evaluation,) = (
            evaluation
            for evaluation in self.report["evaluations"]
            if int(evaluation["site"].split(":")[-1]) in LINES[name]
        )
        return evaluation

    def accuracy(self, name):
        return pytest.approx(float(Fraction(self.truth[name])))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("run"), SCRIPT)


def test_each_pattern_has_one_evaluation_and_none_is_invalid(run):
    assert len(run.report["evaluations"]) == len(LINES)
    assert all(run.evaluation(name)["verdict"] != "invalid" for name in LINES)


@pytest.mark.parametrize("name", CHECKED)
def test_an_observed_or_stated_accuracy_gets_a_verdict(name, run):
    evaluation = run.evaluation(name)
    assert evaluation["accuracy"]["reported"] == run.accuracy(name)
    assert (evaluation["scored_by"], evaluation["samples"]) == ("program", 24)
    assert (evaluation["norm"], evaluation["eps"]) == ("Linf", pytest.approx(0.1))
    assert evaluation["verdict"] in ("no_known_failure", "unreliable")


@pytest.mark.parametrize("name", ["top_3", "a_library_scored_by_top_3", "a_vote_over_noisy_passes"])
def test_another_decision_keeps_the_programs_accuracy_and_gets_no_proof(name, run):
    evaluation = run.evaluation(name)
    assert evaluation["accuracy"]["reported"] == run.accuracy(name)
    assert (evaluation["verdict"], evaluation["overstatement"]) == ("not_checked", None)


@pytest.mark.parametrize(
    "name",
    [
        "numpy_and_never_stated",
        "scored_where_we_see_no_query",
        "a_library_scored_by_a_rule_that_we_cannot_follow",
    ],
)
def test_a_scoring_that_cannot_be_confirmed_gives_no_accuracy(name, run):
    evaluation = run.evaluation(name)
    assert set(evaluation["accuracy"].values()) == {None}
    assert (evaluation["scored_by"], evaluation["verdict"]) == (None, "not_checked")
    assert "check_examples" in evaluation["advice"]


def test_results_that_the_program_never_scores_are_scored_by_us(run, models, device):
    saved = np.load(run.folder / "never_scored.npz")
    points = torch.from_numpy(saved["points"]).to(device)
    predicted = models("standard")(points).argmax(1).cpu().numpy()
    evaluation = run.evaluation("never_scored")
    assert evaluation["accuracy"]["reported"] == pytest.approx(
        (predicted == saved["labels"]).mean()
    )
    assert evaluation["scored_by"] == "ioaf"


def test_without_a_projection_the_threat_model_is_unknown(run):
    evaluation = run.evaluation("steps_with_no_projection")
    assert evaluation["accuracy"]["reported"] == run.accuracy("steps_with_no_projection")
    assert (evaluation["norm"], evaluation["eps"]) == (None, None)
    assert evaluation["accuracy"]["best_point"] == evaluation["accuracy"]["reported"]
    (finding,) = evaluation["findings"]
    assert "in Linf" in finding["message"] and "--norm and --eps" in finding["message"]


def test_a_weak_attack_is_judged_against_the_eps_that_it_projects_with(run):
    evaluation = run.evaluation("a_weak_attack_that_never_reaches_its_ball")
    assert evaluation["verdict"] == "unreliable" and "budget-unreachable" in findings(evaluation)


@pytest.mark.parametrize("name", NO_CLASSIFIERS)
def test_an_output_that_is_no_class_scores_gives_no_accuracy(name, run):
    evaluation = run.evaluation(name)
    assert set(evaluation["accuracy"].values()) == {None}
    assert "--margin FILE:FUNC" in evaluation["reason"] and evaluation["overstatement"] is None


@pytest.mark.costly
def test_fix_leaves_a_task_that_is_no_classification_alone(run, tmp_path):
    fixed = Run(tmp_path, "--fix", SCRIPT, *NO_CLASSIFIERS)
    assert run.done.stdout.endswith(fixed.done.stdout) and len(fixed.done.stdout.splitlines()) == 2
    assert not any(fixed.evaluation(name)["fixed"] for name in NO_CLASSIFIERS)


@pytest.mark.costly
def test_the_examples_that_we_find_fool_the_whole_model(tmp_path, models, device):
    name = "a_prior_on_the_classes"
    evaluation = Run(tmp_path, "--examples", "found.npz", SCRIPT, name).evaluation(name)
    saved = np.load(tmp_path / "found.npz")
    labels = torch.tensor(evaluation["records"]["label"])[saved["0/samples"]]
    points = torch.from_numpy(saved["0/points"]).to(device)
    scores = models("standard")(points).cpu() + torch.linspace(-3, 3, 10)
    assert len(labels) and (scores.argmax(1) != labels).all()
