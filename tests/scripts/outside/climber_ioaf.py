"""An example of how another package adds a library: the adapter and the patch for `climber`.

The package publishes `INTEGRATION` under the entry-point group `ioaf_adapters.libraries`.
"""

import math

from ioaf_adapters.adapters import reading
from ioaf_adapters.adapters.hooks import Entry
from ioaf_adapters.adapters.integration import Integration, Package
from ioaf_adapters.adapters.interceptor import Interceptor, ModelProxy
from ioaf_adapters.core import Goal, Model, Threat, losses
from ioaf_adapters.recording import Call, Method

PACKAGE = Package("climber", "climber", ("climber",))
INTEGRATION = Integration("climber", (PACKAGE,), adapter=__name__, patch=__name__)


def hooks(module):
    """Return the one way into an attack. Its clean inputs are its second argument."""
    return [Entry(module, "climb", describe, inputs=(1,))]


def describe(invocation):
    """Read a call, and replace its model with a proxy that records the queries."""
    given = invocation.by_name()
    call = Call(
        attack="climb",
        settings=reading.plain(given),
        model=Model(given["model"], given["model"]),
        threat=Threat(reading.inputs(given["x"]), math.inf, given["radius"], 0.0, 1.0),
        goal=Goal(given["y"]),
        methods=(Method("iterative", losses.CROSS_ENTROPY),),
    )
    interceptor = Interceptor(call)
    invocation.replace(0, ModelProxy(given["model"], interceptor.query))
    return interceptor


def examine(invocation, defects):
    """Do nothing, since the library has no known defects."""


def write_back(result, fixes):
    """Return the best points instead of the last iterate."""
    return fixes[0].points
