"""Watches one process of `ioaf run` from its start to its end: the first process, or a child.

A `WatchedProcess` patches the libraries, looks for hand-written attacks once torch is imported, and
keeps its report on disk (see `journal.py`). However the process ends, it takes two steps:

1. `close` measures the attacks that are still open, and runs --repair, --checks and --search.
2. `end` saves the report. The first process concludes the run (see `conclusion.py`), and any other
   process saves a part (see `parts.py`).

A forked child inherits the `WatchedProcess`. A child that starts a new Python makes its own through
`boot/sitecustomize.py`, and finds the plan in its environment. A child writes nothing until it is
active, which it becomes with its first attack.
"""

import atexit
import json
import os
import sys
import threading
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wrapt

from .. import tf1
from .._interruptions import raise_if_interruption
from ..adapters.registry import integrations
from ..evaluation.options import Options, StatedThreat, parse_thresholds
from ..evaluation.session import LOCK, Observer, report_of
from ..evaluation.task import parse_norm
from ..handwritten.other_frameworks.account import ACCOUNT
from ..patching.registry import REGISTRY
from ..patching.summary import at_worker_exit, is_worker
from ..reporting import Report, ReportError, tell, warn
from ..reporting.notices import explain
from . import (
    cpu_only,
    exits,
    gradient_hooks,
    imports,
    legacy,
    output_numbers,
    parts,
    successor,
    workers,
)
from .conclusion import Conclusion
from .ending import Ending, EnoughSamples
from .journal import Journal
from .margin_file import MarginInFile
from .plan import Plan
from .signals import PATIENCE_SECONDS, EndingSignals

if TYPE_CHECKING:  # These import torch.
    from ..evaluation.measure import Measurement
    from ..handwritten.discovery import Discovery
    from .follow_ups import FollowUps
    from .scorings import ScoringWatcher

_RUN_VARIABLE = "IOAF_RUN"  # Child processes find the run's id and plan in this variable.
_RUN_COMMANDS = {("ioaf", "run"), ("ioaf_adapters", "run")}


class WatchedProcess(Observer):
    """One process of the run. Only the first process is given the `conclusion`."""

    def __init__(self, plan: Plan, run_id: str, conclusion: Conclusion | None) -> None:
        self._plan = plan
        self._run_id = run_id
        self._session = REGISTRY.process.session
        self._signals = EndingSignals(self.finish)
        self._begin_report(conclusion)
        self._session.stated = _stated_threat(plan)
        self._session.name = plan.name
        self._options = Options(
            fix=plan.fix,
            probes=not plan.no_probes,
            reject=plan.reject,
            margin=MarginInFile(plan.margin) if plan.margin else None,
            ignore_index=plan.ignore_index,
            pictures=plan.pictures,
            proof=plan.proof is not None,
            progress=not plan.no_progress,
            strict="IOAF_STRICT" in os.environ,
            thresholds=parse_thresholds(plan.threshold),
        )
        # Each thread has a discovery, which looks for its hand-written attacks.
        self._discoveries: list[Discovery] = []
        # A forked child keeps its parent's discoveries alive. To free one of the parent's tensors
        # may call CUDA, which then fails.
        self._inherited_discoveries: list[Discovery] = []
        # These two are made when the program imports torch.
        self._scorings: ScoringWatcher | None = None
        self._follow_ups: FollowUps | None = None

    def _begin_report(self, conclusion: Conclusion | None) -> None:
        """Set all that a forked child must not share with its parent."""
        self._conclusion = conclusion
        self._part_path = parts.new_path(self._plan, self._run_id)
        self._journal = Journal(self._session, self._plan, self._save_so_far)
        self._samples_by_evaluation: Counter[Hashable] = Counter()
        self._threads_told_to_end: set[int] = set()  # They have reached --max-samples.
        self._is_active = False
        self._is_closing = False
        self._has_warned_of_writing = False
        self._exit_status: int | None = None  # This is set once the process has ended.

    def start(self) -> None:
        """Install all our hooks, before the program's first line."""
        self._session.observer = self
        REGISTRY.under_ioaf_run = True
        REGISTRY.watch(dict.fromkeys(integrations(), self._options))
        imports.install(self._plan.watch)
        output_numbers.listen()
        gradient_hooks.install((self._session, self._options))
        if self._plan.legacy:
            legacy.restore_old_names()
        if self._plan.cpu:
            cpu_only.hide_gpus()
        wrapt.register_post_import_hook(self._after_import_of_torch, "torch")
        tf1.watch_sessions((self._session, self._options))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)
        self._signals.disguise()
        exits.intercept(self._before_exit, self._before_exec)
        if self._conclusion:
            self._activate()
        else:
            atexit.register(self._finish_child)

    def _after_import_of_torch(self, _: Any) -> None:
        """Start watching torch. This runs inside the program's import, which must not fail."""
        try:
            self._watch_torch()
        except Exception as error:
            if self._options.strict:
                raise
            warn(f"hand-written attacks cannot be watched on this torch: {error!r}")
            raise_if_interruption(error)

    def _watch_torch(self) -> None:
        from ..handwritten.discovery import Discovery
        from ..handwritten.observing import queries, warning_sources
        from ..patching import module_calls
        from .follow_ups import FollowUps
        from .scorings import ScoringWatcher

        self._follow_ups = FollowUps(self._plan, self._session)
        scorings = ScoringWatcher(self._session, self._follow_ups.add)
        self._scorings = scorings

        def new_discovery() -> Discovery:
            discovery = Discovery(self._session, self._options, scorings)
            self._discoveries.append(discovery)
            return discovery

        queries.listen_always(new_discovery)
        module_calls.follow_program()
        warning_sources.name_the_program()

    def _after_fork(self) -> None:
        """Start anew in the child, since the parent's evaluations are the parent's to report."""
        self._session.clear()
        ACCOUNT.clear()
        self._signals.after_fork()
        self._begin_report(conclusion=None)
        self._inherited_discoveries += self._discoveries
        self._discoveries.clear()
        if self._scorings and self._follow_ups:
            self._scorings.clear()
            self._follow_ups.clear()

    def _activate(self) -> None:
        """Note that there is something to lose. A first write shows that, should we be killed."""
        if self._conclusion is None:  # A worker's threads may go on after its finalisers.
            self._exit_status = None
        if not self._is_active:
            self._is_active = True
            if is_worker():
                at_worker_exit(self._finish_child)
            self._write(self._journal.update)
        self._signals.catch()

    # The session calls these methods, which `Observer` explains.

    def before_attack(self) -> None:
        from ..handwritten.observing import queries

        discovery = queries.current_listener()
        if discovery:  # It measures any hand-written attack that is still open.
            discovery.before_weights_change(())

    def admit(self, evaluation: Hashable, samples: int) -> None:
        self._activate()
        limit = self._plan.max_samples
        if limit and self._samples_by_evaluation[evaluation] >= limit:
            self._end_at_max_samples()
        self._samples_by_evaluation[evaluation] += samples

    def measured(self, call: "Measurement") -> None:
        if self._scorings and self._follow_ups:
            for discovery in list(self._discoveries):
                discovery.unaccounted.note_attacked(call.state.modules)
            self._scorings.remember(call)
            self._follow_ups.add(call)

    def before_change(self, weights: Iterable[object]) -> None:
        if self._follow_ups:
            self._follow_ups.run_before_change(weights)

    def after_call(self) -> None:
        self._activate()
        self._write(self._journal.update)

    def _end_at_max_samples(self) -> None:
        """Raise an exception that ends the program, or exit if it has swallowed one before."""
        if workers.is_in_pool():
            message = "--max-samples cannot end a worker of a Pool, which would wait for ever"
            self._session.warn_once("max-samples", message)
            return
        has_swallowed_exception = threading.get_ident() in self._threads_told_to_end
        if has_swallowed_exception and not self._is_closing and not is_worker():
            ending = Ending(error=EnoughSamples())
            flush_streams()
            self.close(ending)
            atexit._run_exitfuncs()
            exits.exit_at_once(self.end(ending))
        self._threads_told_to_end.add(threading.get_ident())
        if self._conclusion:
            raise EnoughSamples
        raise SystemExit(0)

    # These methods keep the report on disk.

    def _write(self, write_journal: Callable[[], None]) -> None:
        """Write the journal. If that fails, say so once and let the program go on."""
        try:
            with self._signals.deferred(), LOCK:
                if self._exit_status is None:
                    write_journal()
        except Exception as error:
            if not self._is_closing:
                raise_if_interruption(error)
            if self._options.strict and not isinstance(error, OSError):
                raise
            if not self._has_warned_of_writing and not self._is_closing:
                self._has_warned_of_writing = True
                tell(f"the report cannot be kept up to date: {explain(error)}")

    def _save_so_far(self, report: Report) -> None:
        if self._conclusion:
            self._conclusion.save_so_far(report)
        else:
            parts.save(report, self._part_path, self._plan)

    # These methods end the process.

    def close(self, ending: Ending) -> None:
        """Measure the attacks that are open. Unless the ending is abrupt, run the follow-ups."""
        self._is_closing = True
        error = ending.error if isinstance(ending.error, Exception) else None
        for discovery in self._discoveries:
            with suppress(EnoughSamples, SystemExit):
                if ending.abrupt:
                    discovery.interrupt()
                else:
                    discovery.finish(error)
        if self._is_active and self._follow_ups and not ending.abrupt:
            self._write(self._journal.catch_up)  # What follows may take hours.
            self._follow_ups.run_at_end()

    def end(self, ending: Ending) -> int:
        """Save what there is, unless that has been done, and return the process's exit status."""
        if self._exit_status is not None or not self._is_active:
            return ending.status or self._exit_status or 0
        with self._signals.deferred():
            report = self._final_report(ending)
            self._exit_status = ending.status
            if self._conclusion:
                gradient_hooks.remove()
                self._exit_status = self._conclusion.conclude(report, ending.status)
            else:
                try:
                    parts.save(report, self._part_path, self._plan)
                except (OSError, ReportError) as error:
                    tell(f"a child process's part was not saved: {explain(error)}")
        return self._exit_status

    def finish(self, ending: Ending) -> int:
        """Call `close` and `end`, and return the process's exit status."""
        # A pool may terminate its worker meanwhile, and that has to wait.
        protection = self._signals.deferred() if is_worker() else nullcontext()
        with protection:
            try:
                interrupts_closing = ending.abrupt and self._is_closing
                if self._exit_status is None and not interrupts_closing:
                    self.close(ending)
            finally:
                status = self.end(ending)
        return status

    def _final_report(self, ending: Ending) -> Report:
        if self._threads_told_to_end and not ending.event:
            ending = Ending(error=EnoughSamples())
        subject = "the program" if self._conclusion else "a child process"
        cause = ending.cause(subject)

        # If another thread is in the middle of a long measurement, the last written report serves.
        report = self._journal.latest
        timeout = PATIENCE_SECONDS if ending.abrupt else -1
        if LOCK.acquire(timeout=timeout):
            try:
                report = report_of(self._session)
            finally:
                LOCK.release()
        return self._journal.labelled(report, partial=cause is not None, ended_by=cause)

    def _finish_child(self) -> None:
        # At exit, an error that ended the process is either being handled or has been printed.
        error = sys.exc_info()[1] or getattr(sys, "last_value", None)
        self.finish(Ending.by_error(error))

    def _before_exit(self, status: int) -> int:
        return self.finish(Ending.by_status(status, abrupt=status != 0))

    def _before_exec(self, command: exits.Command) -> exits.Command:
        """Save the report before another program replaces this one, and return what to execute."""
        conclusion = self._conclusion
        if conclusion is None:
            self.finish(Ending())
            return command
        _, arguments, _ = command
        if self._exit_status is not None or _is_ioaf_run(arguments):
            if self._session.calls:
                self.finish(Ending())
            return command

        # Our report becomes one of the parts, and the successor concludes the run.
        self.close(Ending())
        self._conclusion = None
        self.end(Ending())
        return successor.supervised(command, conclusion)


def start_first_process(plan: Plan) -> WatchedProcess:
    """Start a run in this process, and let its future children join it."""
    run_id = uuid.uuid4().hex[:6]
    process = WatchedProcess(plan, run_id, Conclusion.of(plan, run_id))
    os.environ[_RUN_VARIABLE] = json.dumps([run_id, asdict(plan)])
    python_path = [str(Path(__file__).with_name("boot"))]
    if os.environ.get("PYTHONPATH"):
        python_path.append(os.environ["PYTHONPATH"])
    os.environ["PYTHONPATH"] = os.pathsep.join(python_path)
    process.start()
    return process


def start_as_child() -> None:
    """Join the run that the environment names. A run inside a run sets itself up instead."""
    if not _is_ioaf_run(sys.orig_argv):
        run_id, plan_fields = json.loads(os.environ[_RUN_VARIABLE])
        WatchedProcess(Plan(**plan_fields), run_id, conclusion=None).start()


def flush_streams() -> None:
    """Flush the program's output, so that it comes before our summary."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def _stated_threat(plan: Plan) -> StatedThreat:
    p = parse_norm(plan.norm) if plan.norm else None
    bounds = (plan.bounds[0], plan.bounds[1]) if plan.bounds else None
    return StatedThreat(p, plan.eps, bounds)


def _is_ioaf_run(arguments: list[str]) -> bool:
    words = [Path(argument).name for argument in arguments]
    return not _RUN_COMMANDS.isdisjoint(pairwise(words))
