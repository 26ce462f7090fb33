"""A release that our hooks do not fit is called too old, or too new."""

import sys
import types

import pytest

import ioaf_adapters as ioaf
from ioaf_adapters.cli import main


@pytest.mark.parametrize(("version", "misfit"), [("2.4.0", "too old"), ("10.0rc1", "too new")])
def test_the_status_the_warning_and_the_doctor_name_the_cause(version, misfit, monkeypatch, capsys):
    import foolbox.attacks.base  # noqa: F401

    for name in [each for each in sys.modules if each.partition(".")[0] == "foolbox"]:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    sys.modules["foolbox"].__version__ = version
    words = f"foolbox {version} is {misfit}: we have tested 3.0.4 to 3.3.4"
    with pytest.warns(RuntimeWarning, match=words), ioaf.audit():
        status = ioaf.status()["foolbox"]
    assert status == "failed" and status.detail.startswith(words)
    assert main(["doctor"]) == 1 and words in capsys.readouterr().out
