"""How a process of the run came to its end."""

import signal
from dataclasses import dataclass

ENOUGH = "it was ended by --max-samples"


class Enough(BaseException):
    """Ends the program once it has attacked --max-samples samples."""


@dataclass(frozen=True)
class Ending:
    """`event` says what cut the process short, if anything did. After an `abrupt` ending, such as
    a signal, no further work is begun. A negative `status` is a signal's."""

    status: int = 0
    event: str | None = None
    error: BaseException | None = None
    abrupt: bool = False

    @classmethod
    def by_error(cls, error: BaseException | None) -> "Ending":
        if error is None or isinstance(error, Enough):
            return cls(error=error)
        if isinstance(error, SystemExit):
            code = error.code
            return cls.by_status(code or 0 if code is None or isinstance(code, int) else 1)
        status = -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        return cls(
            status, f"raised {type(error).__name__}", error, not isinstance(error, Exception)
        )

    @classmethod
    def by_status(cls, status: int, abrupt: bool = False) -> "Ending":
        status %= 256  # as the shell gets it
        return cls(status, f"exited with status {status}" if status else None, abrupt=abrupt)

    @classmethod
    def by_signal(cls, number: int) -> "Ending":
        event = "was terminated" if number == signal.SIGTERM else f"was ended by signal {number}"
        return cls(-number, event, abrupt=True)

    def cause(self, subject: str) -> str | None:
        """The report's `ended_by`."""
        if isinstance(self.error, Enough):
            return ENOUGH
        return self.event and f"{subject} {self.event}"
