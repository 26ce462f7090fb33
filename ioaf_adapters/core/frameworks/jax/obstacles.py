"""Shows JAX's primitives to a tape, which finds and opens the obstacles among them.

JAX hands every primitive to the current trace of its thread. Ours runs it on the real arrays, so
the function never sees a tracer, and may call NumPy on them. A jaxpr that holds an obstacle is run
in parts. If calling it whole does no harm, we do that too, since the compiler may round
differently, and the outputs must be the model's own.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp
from jax.extend import core

from ...restoring import assigned
from ..backend import Array
from ..tracing import Stack, Step, Tape, live_stack
from . import plans
from .primitives import ARRAYS, LOSSES, begins_softmax, gradient_of, has_integers, stand_in_of


class _Thread(threading.local):
    tape: Any = None


_thread = _Thread()


class _Trace(jax.core.Trace):
    """Hands the primitives to the thread's tape. JAX's own trace is current in these methods."""

    def stage_value(self, value: Any) -> Array:
        array = jnp.asarray(value)
        _thread.tape.record_copies([value], [array])
        return array

    def process_primitive(self, primitive: Any, inputs: Any, parameters: Any, /) -> Any:
        tape = _thread.tape
        outputs = tape.bind(primitive, parameters, list(inputs), live_stack(), is_outermost=True)
        return outputs if primitive.multiple_results else outputs[0]

    def process_call(self, primitive: Any, function: Any, inputs: Any, parameters: Any, /) -> Any:
        with core.set_current_trace(self):
            return function.call_wrapped(*inputs)

    def process_custom_jvp_call(
        self, primitive: Any, function: Any, jvp: Any, inputs: Any, /, **options: Any
    ) -> Any:
        if plans.custom_rule(jvp, function):
            return self._without_custom_rule(function, jvp, inputs)
        # JAX's own functions, such as `relu`, keep their rule. Only a jaxpr can be run twice.
        call = partial(primitive.bind, subfuns=(function, jvp), **options)
        smooth = core.jaxpr_as_fun(jax.make_jaxpr(call)(*inputs))
        return _thread.tape.run_as_one_step(smooth, list(inputs), live_stack())

    def process_custom_vjp_call(
        self, primitive: Any, function: Any, forward: Any, backward: Any, inputs: Any, /, **_: Any
    ) -> Any:
        return self._without_custom_rule(function, backward, inputs)

    def _without_custom_rule(self, function: Any, rule: Any, inputs: Any) -> Any:
        outputs = self.process_call(None, function, inputs, None)
        _thread.tape.note_custom_rule(plans.custom_rule(rule, function), outputs)
        return outputs


_TRACE = _Trace()  # The trace is part of the key of JAX's caches, so a new one would fill them.


class JaxTape(Tape):
    arrays = ARRAYS

    @contextmanager
    def recording(self) -> Iterator[None]:
        with assigned(_thread, "tape", self), core.set_current_trace(_TRACE):
            yield

    def comes_from_outside(self, array: Array) -> bool:
        return isinstance(array, np.ndarray)

    def note_custom_rule(self, line: tuple[str, int] | None, outputs: list[Array]) -> None:
        if line:
            self.note_custom_backward(*line, outputs)

    def bind(
        self,
        primitive: Any,
        parameters: dict[str, Any],
        inputs: list[Array],
        stack: Stack,
        *,
        is_outermost: bool = False,
    ) -> list[Array]:
        """Run a primitive, and record what it does. Return its outputs as a list."""

        def function(*inputs: Array) -> list[Array]:
            outputs = primitive.bind(*inputs, **primitive.get_bind_params(parameters))
            return list(outputs) if primitive.multiple_results else [outputs]

        name = primitive.name
        flags = list(map(self.follows, inputs))
        constants = parameters["jaxpr"].consts if name == "jit" else []
        follows_constants = any(map(self.follows, constants))
        if not any(flags) and not follows_constants:
            return function(*inputs)
        if begins_softmax(name, parameters, stack):
            self.logits.append(inputs[0])
        followed = [array if flag else None for array, flag in zip(inputs, flags, strict=True)]
        stand_in = stand_in_of(name, parameters, followed)
        if stand_in or name not in plans.WITH_JAXPRS:
            outputs = function(*inputs)
            if outputs and outputs[0] is inputs[0]:  # as from `stop_gradient`
                outputs[0] = outputs[0].copy()
            gradient = None if name in LOSSES else partial(gradient_of, function)
            kind = stand_in.kind if stand_in else LOSSES.get(name, name)
            self.record(Step(kind, inputs, outputs, gradient, stand_in, stack))
            return outputs
        is_plain = not follows_constants and not has_integers(followed)
        if is_plain and not plans.has_to_open(name, parameters, flags):
            return self.run_as_one_step(function, inputs, stack)
        results = self._open(name, parameters, inputs, stack)
        if not is_outermost or not all(map(plans.is_repeatable, core.jaxprs_in_params(parameters))):
            return results
        outputs = function(*inputs)
        self.record_copies(results, outputs)
        return outputs

    def run_as_one_step(
        self,
        function: Callable[..., list[Array]],
        inputs: list[Array],
        stack: Stack,
        followed: Sequence[int] | None = None,
    ) -> list[Array]:
        """Call a function that holds no obstacle, and record it.

        `followed` has the positions of the outputs to follow. By default those are the floats.
        """
        outputs = function(*inputs)
        if followed is None:
            followed = [index for index, made in enumerate(outputs) if ARRAYS.is_continuous(made)]

        def followed_outputs(*inputs: Array) -> list[Array]:
            results = function(*inputs)
            return [results[index] for index in followed]

        if any(list(map(self.follows, inputs))):
            gradient = partial(gradient_of, followed_outputs)
            made = [outputs[index] for index in followed]
            self.record(Step("operation with no gradient", inputs, made, gradient, stack=stack))
        return outputs

    def _open(
        self, name: str, parameters: dict[str, Any], inputs: list[Array], stack: Stack
    ) -> list[Array]:
        if name == "cond":
            return self._run(parameters["branches"][int(inputs[0])], inputs[1:], stack)
        if name == "while":
            return self._while(parameters, inputs, stack)
        if name == "scan":
            return self._scan(parameters, inputs, stack)
        outputs = self._run(parameters[plans.CALLS[name]], inputs, stack)
        self.note_custom_rule(plans.custom_rule_of(name, parameters), outputs)
        return outputs

    def _while(self, parameters: dict[str, Any], inputs: list[Array], stack: Stack) -> list[Array]:
        of_test, rest = _split(inputs, parameters["cond_nconsts"])
        of_body, carried = _split(rest, parameters["body_nconsts"])
        while self._run(parameters["cond_jaxpr"], of_test + carried, stack)[0]:
            carried = self._run(parameters["body_jaxpr"], of_body + carried, stack)
        return carried

    def _scan(self, parameters: dict[str, Any], inputs: list[Array], stack: Stack) -> list[Array]:
        constants, rest = _split(inputs, parameters["num_consts"])
        carried, scanned = _split(rest, parameters["num_carry"])
        slices = [self.bind(jax.lax.unstack_p, {"axis": 0}, [array], stack) for array in scanned]
        indices = range(parameters["length"])
        made = {}
        for index in reversed(indices) if parameters["reverse"] else indices:
            given = constants + carried + [pieces[index] for pieces in slices]
            outputs = self._run(parameters["jaxpr"], given, stack)
            carried, made[index] = _split(outputs, len(carried))
        columns = zip(*(made[index] for index in indices), strict=True)
        stacked = [self.bind(jax.lax.stack_p, {"axis": 0}, list(rows), stack) for rows in columns]
        return carried + [array for (array,) in stacked]

    def _run(self, closed: Any, inputs: list[Array], stack: Stack) -> list[Array]:
        """Run a jaxpr in parts. It may be closed over constants."""
        jaxpr = getattr(closed, "jaxpr", closed)
        given = [*getattr(closed, "consts", ()), *inputs]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

        def read(atoms: Sequence[Any]) -> list[Array]:
            return [values[atom] if isinstance(atom, core.Var) else atom.val for atom in atoms]

        for part in plans.plan_of(jaxpr, list(map(self.follows, given))):
            if part.function:
                outputs = self.run_as_one_step(
                    part.function, read(part.invars), stack, part.followed
                )
            else:
                equation: Any = part.equation
                where = part.stack + stack
                outputs = self.bind(equation.primitive, equation.params, read(part.invars), where)
            values.update(zip(part.outvars, outputs, strict=True))
        return read(jaxpr.outvars)


def _split(arrays: list[Array], count: int) -> tuple[list[Array], list[Array]]:
    return arrays[:count], arrays[count:]
