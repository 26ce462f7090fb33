import pytest

import ioaf_adapters as ioaf

SUITE = """
import pytest, torch
from cleverhans.torch.attacks.projected_gradient_descent import projected_gradient_descent as pgd
from ioaf_adapters import zoo

def attack(name):
    torch.manual_seed(0)
    x, y = (part[:8] for part in zoo.mnist())
    return pgd(zoo.load(name), x, 0.1, 0.025, 5, float("inf"), 0, 1, y, sanity_checks=False)

UNWATCHED = attack("distilled")

def test_unchanged():
    assert torch.equal(attack("distilled"), UNWATCHED)

def test_no_attack():
    pass

@pytest.mark.ioaf(probes=False)
def test_fixture(ioaf_audit):
    attack("standard")
    (evaluation,) = ioaf_audit.report.evaluations
    assert evaluation.indicators["I1"].status == "not_measured" and not evaluation.fixed
"""

FAULTY = """
import pytest, torch, torchattacks
from ioaf_adapters import zoo

x, y = (part[:64] for part in zoo.mnist())

class Careless(torchattacks.FGSM):
    def forward(self, images, labels):
        return (2 * super().forward(images, labels) - images).clamp(0, 1)

def test_careless():
    Careless(zoo.load("standard"), 0.1)(x[:4], y[:4])

@pytest.mark.parametrize("seed", [0, 1])
def test_lost(seed):
    torch.manual_seed(seed)
    torchattacks.PGD(zoo.load("kwta"), 0.15, 0.1, 30)(x, y)

@pytest.mark.parametrize("eps", [8, 5000])
def test_huge_eps(eps):
    torchattacks.FGSM(zoo.load("standard"), eps)(x[:4], y[:4])
"""


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["in one process", "under xdist"])
@pytest.mark.slow
def test_an_unchanged_suite_lists_every_verdict_on_request(workers, pytester):
    pytester.makepyfile(test_theirs=SUITE)
    result = pytester.runpytest_subprocess("--ioaf-all", "--ioaf-report=seen.json", *workers)
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines(
        [
            "test_theirs.py::test_fixture",
            "  cleverhans projected_gradient_descent: *",
            "test_theirs.py::test_unchanged",
            "  cleverhans projected_gradient_descent: unreliable (I1 I6 large-logits)",
        ],
        consecutive=True,
    )
    result.stdout.no_fnmatch_line("*::test_no_attack")
    saved = ioaf.Report.load(pytester.path / "seen.json").evaluations
    assert [it.name for it in saved] == [
        f"test_theirs.py::test_{it}" for it in ("unchanged", "fixture")
    ]


def test_by_default_only_a_maintainers_faults_are_listed_by_attack(pytester):
    pytester.makepyfile(test_theirs=FAULTY)
    result = pytester.runpytest_subprocess("--ioaf")
    result.assert_outcomes(passed=5)
    section = result.stdout.str().partition("= ioaf =")[2].splitlines()[1:-1]
    pytest.LineMatcher(
        [it for it in section if not it.startswith("    ") or "::" in it]
    ).fnmatch_lines(
        [
            "torchattacks Careless",
            "  outside-ball: *",
            "    test_theirs.py::test_careless",
            "torchattacks PGD",
            "  lost-success: I3, on * of 64 samples. *",
            "    test_theirs.py::test_lost[[]0] (and 1 more)",
            "2 faults in 2 attacks, in 5 evaluations of 5 tests. *",
        ],
        consecutive=True,
    )
    assert not any("huge" in each or "invalid" in each for each in section)


def test_switched_off_it_hooks_nothing_and_imports_no_torch(pytester):
    pytester.makepyfile(
        """
        import sys

        def test_it(pytestconfig):
            assert pytestconfig.pluginmanager.has_plugin("ioaf")
            assert not pytestconfig.pluginmanager.has_plugin("ioaf-watcher")
            assert not {"torch", "rich", "ioaf_adapters.patching.wrapper"} & set(sys.modules)
        """
    )
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=1)
    result.stdout.no_fnmatch_line("*= ioaf =*")
