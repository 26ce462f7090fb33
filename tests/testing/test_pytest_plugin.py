import os
import sys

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


@pytest.mark.costly_except("in one process")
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


@pytest.mark.costly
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


@pytest.mark.costly
@pytest.mark.slow
@pytest.mark.download
@pytest.mark.parametrize("release", ["6.2.5", "6.0.2"])
def test_it_works_under_pytest_6(release, pytester, tmp_path, monkeypatch):
    install = ["pip", "install", "--target", tmp_path, f"pytest=={release}"]
    assert pytester.run(sys.executable, "-m", *install).ret == 0
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # The other plugins need pytest 7.
    pytester.makepyfile(test_theirs=SUITE)
    # The rewriting of assertions in pytest 6 fails on later releases of Python.
    command = [
        sys.executable,
        "-m",
        "pytest",
        "--assert=plain",
        "-p",
        "ioaf_adapters.pytest_plugin",
    ]
    pytester.run(*command, "-k", "no_attack").assert_outcomes(passed=1)
    result = pytester.run(*command, "--ioaf-all", "--ioaf-report=seen.json")
    result.assert_outcomes(passed=3)
    result.stdout.fnmatch_lines([f"*pytest-{release}*", "*: unreliable (I1 I6 large-logits)"])
    assert len(ioaf.Report.load(pytester.path / "seen.json").evaluations) == 2
