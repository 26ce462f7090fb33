"""The matrix's rows for TensorFlow and JAX are what those pins do."""

import pytest

from compat_matrix import environments, runner

PINS = {name: pin for name, pin in environments.pins().items() if pin.framework != "torch"}


@pytest.mark.parametrize("name", [name for name, pin in PINS.items() if not pin.repository])
@pytest.mark.costly
@pytest.mark.download
def test_a_quick_slice_of_each_framework_gives_what_is_recorded(name):
    rows = runner.run(PINS[name], environments.default_cache(), "cpu", "quick")
    for package, row in rows.items():
        recorded = runner.recorded("cpu")[name][package]
        assert row["inventory"] == recorded["inventory"]
        assert row["cells"]
        for attack, cell in row["cells"].items():
            assert cell["status"] == recorded["cells"][attack]["status"], (attack, cell)
