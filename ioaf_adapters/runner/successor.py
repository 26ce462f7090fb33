"""Carries a run on when the program replaces itself with another, through `os.exec*`.

Nothing of ours would be left to conclude the run. So the process executes `main` of this module
instead, which starts the other program as its child, waits for it, and then concludes. The other
program's attacks thus join the report, and `--check` still decides the exit status.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NoReturn

from ..reporting import Report, tell
from ..reporting.data import Run
from ..reporting.notices import explain
from .conclusion import Conclusion
from .ending import Ending
from .exits import Command
from .output import OutputFile
from .plan import Plan
from .signals import die_of

_CANNOT_EXECUTE = 126  # A shell gives this exit status too.
_FORWARDED_SIGNALS = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def supervised(command: Command, conclusion: Conclusion) -> Command:
    """Return a command that runs the given one through `main`."""
    path, arguments, environment = command
    state = json.dumps([asdict(conclusion), os.path.abspath(path), arguments])
    folders = [os.path.abspath(folder) for folder in sys.path]
    code = f"import sys; sys.path += {folders!a}; from {__name__} import main; main()"
    # Without -I, the environment would start this Python as one more watched child.
    return sys.executable, [sys.executable, "-I", "-c", code, state], environment


def main() -> NoReturn:
    """Run the program that `supervised` has put on the command line, and conclude the run."""
    conclusion_fields, path, arguments = json.loads(sys.argv[1])
    conclusion = _conclusion_from(conclusion_fields)
    ending = _run(path, arguments)

    cause = ending.cause("the program")
    plan = conclusion.plan
    run = Run(
        partial=cause is not None, ended_by=cause, command=plan.command, options=plan.options()
    )
    status = conclusion.conclude(Report((), run), ending.status)
    if status < 0:
        die_of(-status)
    sys.exit(status)


def _conclusion_from(fields: dict[str, Any]) -> Conclusion:
    files = {}
    for name in ("report_file", "examples_file", "proof_file"):
        files[name] = fields[name] and OutputFile(**fields[name])
    return Conclusion(Plan(**fields["plan"]), fields["run_id"], **files)


def _run(path: str, arguments: list[str]) -> Ending:
    try:
        program = subprocess.Popen(arguments, executable=path, close_fds=False)
    except OSError as error:
        tell(explain(error))
        return Ending.by_status(_CANNOT_EXECUTE)
    for name in _FORWARDED_SIGNALS:
        with suppress(AttributeError):  # The platform may lack this signal.
            signal.signal(getattr(signal, name), lambda number, _: program.send_signal(number))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends it to both of us.
    status = program.wait()
    if status < 0:
        return Ending.by_signal(-status)
    return Ending.by_status(status)
