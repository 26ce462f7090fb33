"""When the program replaces itself with another, we take its place and run that as our child.

So the other's attacks join the report, and `--check` still decides the exit status.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import NoReturn

from ..reporting import Report, tell
from ..reporting.data import Run
from ..reporting.notices import explain
from .conclusion import Conclusion
from .ending import Ending
from .exits import Command
from .output import Output
from .plan import Plan
from .signals import die_of

_CANNOT_EXECUTE = 126  # as in a shell
_FORWARDED = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")


def supervised(command: Command, conclusion: Conclusion) -> Command:
    path, arguments, environment = command
    state = json.dumps([asdict(conclusion), os.path.abspath(path), arguments])
    folders = [os.path.abspath(each) for each in sys.path]
    code = f"import sys; sys.path += {folders!a}; from {__name__} import main; main()"
    # Isolated, or the environment would start it as one more watched child.
    return sys.executable, [sys.executable, "-I", "-c", code, state], environment


def main() -> NoReturn:
    state, path, arguments = json.loads(sys.argv[1])
    plan, examples = Plan(**state["plan"]), state["examples"] and Output(**state["examples"])
    conclusion = Conclusion(plan, state["run"], Output(**state["output"]), examples)
    ending = _run(path, arguments)
    cause = ending.cause("the program")
    own = Report((), Run(cause is not None, cause, plan.command, plan.options()), [])
    if (status := conclusion.reach(own, ending.status)) < 0:
        die_of(-status)
    sys.exit(status)


def _run(path: str, arguments: list[str]) -> Ending:
    try:
        program = subprocess.Popen(arguments, executable=path, close_fds=False)
    except OSError as error:
        tell(explain(error))
        return Ending.by_status(_CANNOT_EXECUTE)
    for name in _FORWARDED:
        with suppress(AttributeError):
            signal.signal(getattr(signal, name), lambda number, _: program.send_signal(number))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to both of us
    status = program.wait()
    return Ending.by_signal(-status) if status < 0 else Ending.by_status(status)
