"""Describes how a process of the run came to its end: normally, by an error or by a signal.

`process.py` decides from the `Ending` what may still be done, what the exit status is, and whether
the report is marked as partial.
"""

import signal
from dataclasses import dataclass

ENDED_BY_MAX_SAMPLES = "it was ended by --max-samples"


class EnoughSamples(BaseException):
    """Ends the program once it has attacked as many samples as --max-samples allows."""


@dataclass(frozen=True)
class Ending:
    """The end of one process. The default is a normal end."""

    status: int = 0  # A negative status stands for the signal with that number.
    event: str | None = None  # If the process was cut short, this completes "The program".
    error: BaseException | None = None
    abrupt: bool = False  # After an abrupt end, such as a signal, no further work is begun.

    @classmethod
    def by_error(cls, error: BaseException | None) -> "Ending":
        """Return the end of a program that raised this error, or none."""
        if error is None or isinstance(error, EnoughSamples):
            return cls(error=error)
        if isinstance(error, SystemExit):
            return cls.by_status(_status_of(error))
        return cls(
            status=-signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1,
            event=f"raised {type(error).__name__}",
            error=error,
            abrupt=not isinstance(error, Exception),
        )

    @classmethod
    def by_status(cls, status: int, *, abrupt: bool = False) -> "Ending":
        """Return the end of a program that exited with this status."""
        status %= 256  # The shell gets only one byte.
        event = f"exited with status {status}" if status else None
        return cls(status, event, abrupt=abrupt)

    @classmethod
    def by_signal(cls, number: int) -> "Ending":
        """Return the end of a program that got this signal."""
        event = "was terminated" if number == signal.SIGTERM else f"was ended by signal {number}"
        return cls(-number, event, abrupt=True)

    def cause(self, subject: str) -> str | None:
        """Return the report's `ended_by`, with a `subject` such as "the program"."""
        if isinstance(self.error, EnoughSamples):
            return ENDED_BY_MAX_SAMPLES
        if self.event is None:
            return None
        return f"{subject} {self.event}"


def _status_of(request: SystemExit) -> int:
    if request.code is None:
        return 0
    if isinstance(request.code, int):
        return request.code
    return 1  # Python prints any other code as a message.
