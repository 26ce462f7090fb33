"""From a `Call` and its model queries to a `Recording`, and from that to the best points."""

from .call import Call, Family, Method, Rerun, Visit, stepping
from .choice import Choice, RowTest
from .outcome import Fix, Outcome
from .recorder import Recorder
from .recording import Recording
from .run import Run
