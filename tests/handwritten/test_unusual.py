"""`ioaf run` follows the samples through unusual attacks, and lets no gradient vanish."""

import statistics
import sys

import pytest
from drivers import findings
from running import SCRIPTS, by_pattern, call, ioaf_run, pattern_lines

import ioaf_adapters as ioaf

pytestmark = pytest.mark.slow  # they share a run of every pattern

SCRIPT = SCRIPTS / "unusual.py"
LINES = pattern_lines(SCRIPT)
UNMEASURED_NORM = ["a_radius_that_shrinks_on_success", "a_gradient_for_each_class_and_no_labels"]
MINIMUM_NORM = ["a_penalty_on_the_distance", *UNMEASURED_NORM]
NO_BALL = ["a_patch", "a_flow_field", *UNMEASURED_NORM]
OTHERWISE = {
    "purified_queries_that_are_the_only_scoring": "only changed copies",
    "a_defence_after_the_attack": "If that is a defence",
    "a_defence_after_a_library": "If that is a defence",
    "a_defence_after_an_inline_loop": "If that is a defence",
    "other_weights_in_the_same_module": "other weights",
    "a_model_that_is_drawn_outside_forward": "draws it anew",
    "the_same_under_a_library": "draws it anew",
}
UNFOLLOWED = {
    "a_model_that_is_no_module": "through no nn.Module",
    "a_model_with_one_output": "no query or result was seen to follow",
    "an_attack_module_without_labels": "inside its call",
}
NO_ATTACKS = ["training_with_a_gradient_penalty", "noise_and_corruptions"]
RAW = "the_raw_result_of_foolbox"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return ioaf_run(tmp_path_factory.mktemp("run"), "--threshold", "query_floor=600", SCRIPT)


@pytest.fixture(scope="module")
def seen(run):
    return by_pattern(*run, LINES)


def only(name, seen):
    """Its one evaluation, which has the printed accuracy over all samples."""
    printed, (evaluation,) = seen[name]
    assert evaluation["accuracy"]["reported"] == pytest.approx(printed)
    assert evaluation["samples"] == 12
    return evaluation


def test_the_output_and_the_random_stream_are_as_without_us(run, tmp_path):
    assert run[0].stdout == call(tmp_path, sys.executable, SCRIPT).stdout


@pytest.mark.parametrize(
    "name",
    sorted(LINES.keys() - {*MINIMUM_NORM, *NO_BALL, *OTHERWISE, *UNFOLLOWED, *NO_ATTACKS, RAW}),
)
def test_a_bounded_attack_is_measured(name, seen):
    evaluation = only(name, seen)
    assert (evaluation["norm"], evaluation["eps"]) == ("Linf", pytest.approx(0.1))
    assert evaluation["verdict"] in ("no_known_failure", "unreliable")
    assert findings(evaluation) <= {"single-step"}
    assert evaluation["accuracy"]["clean"] <= 9 / 12 and not evaluation["on_target"]


@pytest.mark.costly_except("a_penalty")
@pytest.mark.parametrize("name", MINIMUM_NORM)
def test_a_minimum_norm_attack_has_distances_and_a_verdict(name, run, tmp_path):
    if name in UNMEASURED_NORM:
        run = ioaf_run(tmp_path, "--norm", "L2", "--threshold", "query_floor=600", SCRIPT, name)
    evaluation = only(name, by_pattern(*run, LINES))
    assert (evaluation["minimum_norm"], evaluation["norm"], evaluation["eps"]) == (True, "L2", None)
    assert evaluation["verdict"] in ("no_known_failure", "unreliable")
    rows = zip(*map(evaluation["records"].get, ("distance", "clean", "best_point")), strict=True)
    distances = [distance for distance, clean, robust in rows if clean and not robust]
    assert min(distances) > 0 and max(distances) < 28
    assert f"is {statistics.median(distances):.4g}, over" in " ".join(run[0].stderr.split())


@pytest.mark.parametrize("name", NO_BALL)
def test_an_attack_with_no_ball_gets_its_indicators_and_no_eps(name, seen):
    evaluation = only(name, seen)
    assert (evaluation["norm"], evaluation["eps"]) == (None, None)
    assert findings(evaluation) == {"ambiguous"} and evaluation["verdict"] != "no_known_failure"
    assert evaluation["indicators"]["I1"]["status"] == "clear"


@pytest.mark.parametrize("name", OTHERWISE)
def test_a_program_that_scores_something_else_keeps_only_its_own_accuracy(name, seen):
    evaluation = only(name, seen)
    assert evaluation["verdict"] == "not_checked" and OTHERWISE[name] in evaluation["reason"]
    assert evaluation["accuracy"]["best_point"] is None and evaluation["overstatement"] is None
    assert evaluation["random_model"] == ("draws" in OTHERWISE[name])


@pytest.mark.costly
def test_restarts_and_skipped_samples_are_repaired_and_saved_by_sample(tmp_path):
    name = "restarts_on_the_survivors_of_all_batches"
    done, report = ioaf_run(tmp_path, "--repair", "--examples", "found.npz", SCRIPT, name)
    evaluation = only(name, by_pattern(done, report, LINES))
    records, accuracy = evaluation["records"], evaluation["accuracy"]
    assert accuracy["repaired"] == sum(records["repaired"]) / 12 <= accuracy["reported"]
    assert {0, 3} <= set(records["attacks"]) and len(set(records["id"])) == 12
    assert ioaf.Report.load(tmp_path / "report.json").evaluations[0].samples == 12


def test_what_was_not_measured_is_not_called_harmless(run):
    unchecked = [each for each in run[0].stderr.split("ioaf: ") if "not checked" in each]
    assert any("I4" in each for each in unchecked)
    assert not any("harmless" in " ".join(each.split()) for each in unchecked)


@pytest.mark.costly
def test_autograd_works_as_without_us_in_scripts_compiled_code_and_transforms(tmp_path):
    script = """
    import torch
    from torch.autograd import functional, gradcheck
    net, x = torch.nn.Linear(3, 2).double(), torch.ones(2, 3).double().requires_grad_()
    torch.nn.init.ones_(net.weight)

    def slope(x):
        return torch.autograd.grad([(x * x).sum()], [x])[0]

    print(torch.jit.script(slope)(x), torch.compile(slope, backend="eager")(x))
    print(gradcheck(net, x), functional.jacobian(net, x, vectorize=True).sum())
    print(torch.func.jacrev(net)(x).sum(), torch.func.jacfwd(net)(x).sum())
    print(torch.func.hessian(lambda it: net(it).square().sum())(x).sum())
    torch.compile(net, backend="aot_eager")(x).sum().backward(inputs=[x])
    print(x.grad, torch.nn.Identity()(x.detach().to_sparse()))
    """
    done, report = ioaf_run(tmp_path, "script.py", script=script)
    assert done.returncode == 0, done.stderr[-2000:]
    assert not any("inside its call" in each["reason"] for each in report["evaluations"])
    assert done.stdout == call(tmp_path, sys.executable, "script.py").stdout


def test_points_beyond_eps_are_invalid(seen):
    evaluation = only(RAW, seen)
    assert evaluation["verdict"] == "invalid" and "outside-ball" in findings(evaluation)


@pytest.mark.parametrize("name", UNFOLLOWED)
def test_what_cannot_be_followed_is_listed_with_its_reason(name, seen):
    (evaluation,) = seen[name][1]
    assert evaluation["verdict"] == "not_checked" and UNFOLLOWED[name] in evaluation["reason"]
    assert evaluation["accuracy"]["reported"] is None


@pytest.mark.parametrize("name", NO_ATTACKS)
def test_what_is_no_attack_is_not_taken_for_one(name, seen):
    assert seen[name][1] == []


def test_check_fails_for_a_missed_attack_beside_a_sound_one(run, seen, tmp_path):
    sound = next(name for name, (_, own) in seen.items() if own[0]["verdict"] == "no_known_failure")
    names = [sound, "a_model_that_is_no_module"]
    done, report = ioaf_run(tmp_path, "--check", "--threshold", "query_floor=600", SCRIPT, *names)
    verdicts = [each["verdict"] for each in report["evaluations"]]
    assert (done.returncode, verdicts) == (1, ["no_known_failure", "not_checked"])


@pytest.mark.costly_except("watch")
@pytest.mark.parametrize("flags", [["--fix"], ["--watch", f"{SCRIPT}:pgd"]], ids=["fix", "watch"])
def test_a_defence_is_seen_after_an_attack_that_is_measured_as_it_returns(flags, tmp_path):
    name = "a_defence_after_the_attack"
    seen = by_pattern(*ioaf_run(tmp_path, "--no-probes", *flags, SCRIPT, name), LINES)
    assert "If that is a defence" in only(name, seen)["reason"]


BEHIND_A_THRESHOLD = """
    import torch, torch.nn.functional as F
    from ioaf_adapters import zoo
    net = zoo.load("standard")
    def defend(points): return torch.from_numpy((points.numpy() > 0.5).astype("float32"))
    def attack(x, y, eps):
        points = x.clone()
        for _ in range(8):
            defended = defend(points).requires_grad_()
            (gradient,) = torch.autograd.grad(F.cross_entropy(net(defended), y), defended)
            points = (points + 0.1 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
        return points
    images, labels = zoo.mnist("test")
    for row in range(8):
        print(net(defend(attack(images[row : row + 1], labels[row : row + 1], 0.3))).argmax(1))
"""


def test_a_result_far_from_what_the_model_got_is_not_read_as_a_perturbation(tmp_path):
    _, report = ioaf_run(tmp_path, "--no-probes", "script.py", script=BEHIND_A_THRESHOLD)
    (evaluation,) = report["evaluations"]
    assert evaluation["verdict"] == "not_checked"
    assert "outside-box" not in findings(evaluation)
