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


@pytest.mark.parametrize("workers", [[], ["-n", "1"]], ids=["in one process", "under xdist"])
@pytest.mark.slow
def test_an_unchanged_suite_is_summed_up_by_test(workers, pytester, monkeypatch, zoo_cache):
    monkeypatch.setenv("IOAF_CACHE", zoo_cache)
    pytester.makepyfile(test_theirs=SUITE)
    result = pytester.runpytest_subprocess("--ioaf", "--ioaf-report=seen.json", *workers)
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
    assert len(ioaf.Report.load(pytester.path / "seen.json").evaluations) == 2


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
