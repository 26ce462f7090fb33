"""Makes PyTorch's warnings name the program's line.

A warning names the line that called the operation. While we observe a program's operations, that
line is one of ours, which would tell the user nothing. `ioaf run` therefore calls
`name_the_program` once, at its start.
"""

import os
import warnings

from .query import user_frames

_OUR_FOLDER = os.path.dirname(__file__)


def name_the_program() -> None:
    """From now on, show such a warning with the innermost line of the program's own code."""
    show = vars(warnings)["_showwarnmsg"]  # Unlike `showwarning`, it is called for a recorded one.

    def show_with_source(message: warnings.WarningMessage) -> None:
        if os.path.dirname(message.filename) == _OUR_FOLDER:
            for frame, line in user_frames()[:1]:
                message.filename = frame.f_code.co_filename
                message.lineno = line
        show(message)

    vars(warnings)["_showwarnmsg"] = show_with_source
