"""A report names each library as its `Integration` does."""

import subprocess
import sys
from pathlib import Path

from ioaf_adapters.adapters.registry import integrations
from ioaf_adapters.reporting.library_titles import title_of

STORED = Path(__file__).parents[1] / "formats" / "report-1.json"


def test_each_library_has_the_title_of_its_integration():
    for name, integration in integrations().items():
        assert title_of(name) == integration.title != name


def test_a_library_that_we_do_not_know_keeps_its_name():
    assert title_of("climber") == "climber"


def test_a_stored_report_names_its_library_without_torch():
    program = (
        "import sys; from ioaf_adapters import Report;"
        "print(Report.load(sys.argv[1]).to_paragraph());"
        "assert 'torch' not in sys.modules"
    )
    words = subprocess.check_output([sys.executable, "-c", program, STORED], text=True)
    assert " from Torchattacks " in words
