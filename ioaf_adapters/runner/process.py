"""Sets up one process of the run, the first or a child."""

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

from .._interruptions import raise_if_interruption
from ..adapters.registry import integrations
from ..evaluation.options import Options, StatedThreat, parse_norm, parse_thresholds
from ..evaluation.session import LOCK, Observer, report_of
from ..patching.registry import REGISTRY
from ..patching.summary import at_worker_exit, is_worker
from ..reporting import Report, ReportError, tell, warn
from ..reporting.notices import explain
from . import exits, imports, output_numbers, parts, shims, successor, workers
from .conclusion import Conclusion
from .ending import Ending, Enough
from .journal import Journal
from .plan import Plan
from .signals import PATIENCE_SECONDS, Signals

if TYPE_CHECKING:  # these import torch
    from ..evaluation.measure import Measurement
    from ..handwritten.discovery import Discovery
    from .follow_ups import FollowUps
    from .scorings import Scorings


class Process(Observer):
    """The first process has the `conclusion`. Any other writes a part."""

    def __init__(self, plan: Plan, run: str, conclusion: Conclusion | None) -> None:
        self.plan, self.run = plan, run
        self.session = REGISTRY.process.session
        self._signals = Signals(self.finish)
        self._begin(conclusion)
        bounds = (plan.bounds[0], plan.bounds[1]) if plan.bounds else None
        p = parse_norm(plan.norm) if plan.norm else None
        self.session.stated = StatedThreat(p, plan.eps, bounds)
        self.session.name = plan.name
        self._options = Options(
            fix=plan.fix,
            probes=not plan.no_probes,
            reject=plan.reject,
            pictures=plan.pictures,
            strict="IOAF_STRICT" in os.environ,
            thresholds=parse_thresholds(plan.threshold),
        )
        self._discoveries: list[Discovery] = []
        # In a forked child, freeing one of the parent's tensors may call CUDA, which then fails.
        self._inherited: list[Discovery] = []
        self._scorings: Scorings | None = None
        self._follow_ups: FollowUps | None = None

    def _begin(self, conclusion: Conclusion | None) -> None:
        self._conclusion, self._part = conclusion, parts.new_path(self.plan, self.run)
        self._journal = Journal(self.session, self.plan, self._save_so_far)
        self._admitted: Counter[Hashable] = Counter()
        self._refused: set[int] = set()  # the threads that --max-samples has told to end
        self._is_active = self._is_closing = self._has_warned = False
        self._status: int | None = None  # once it has ended

    def start(self) -> None:
        self.session.observer, REGISTRY.under_ioaf_run = self, True
        REGISTRY.watch(dict.fromkeys(integrations(), self._options))
        imports.install(self.plan.watch)
        output_numbers.listen()
        if self.plan.legacy:
            shims.restore_old_names()
        if self.plan.cpu:
            shims.hide_gpus()
        wrapt.register_post_import_hook(self._with_torch, "torch")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)
        self._signals.disguise()
        exits.intercept(self._on_exit, self._before_exec)
        if self._conclusion:
            self._activate()
        else:
            atexit.register(self._finish_child)

    def _with_torch(self, _: Any) -> None:
        """Runs inside the program's import of torch, which must not fail because of us."""
        try:
            self._discover()
        except Exception as error:
            if self._options.strict:
                raise
            warn(f"hand-written attacks cannot be watched on this torch: {error!r}")
            raise_if_interruption(error)

    def _discover(self) -> None:
        from ..handwritten.discovery import Discovery
        from ..handwritten.observing import queries, warning_sources
        from ..patching import module_calls
        from .follow_ups import FollowUps
        from .scorings import Scorings

        self._follow_ups = FollowUps(self.plan, self.session)
        self._scorings = scorings = Scorings(self.session, self._follow_ups.add)

        def discovery() -> Discovery:
            self._discoveries.append(Discovery(self.session, self._options, scorings))
            return self._discoveries[-1]

        queries.listen_always(discovery)
        module_calls.follow_program()
        warning_sources.name_the_program()

    def _forked(self) -> None:
        """The parent's evaluations are the parent's to report."""
        self.session.clear()
        self._signals.forked()
        self._begin(None)
        self._inherited += self._discoveries
        self._discoveries.clear()
        if self._scorings and self._follow_ups:
            self._scorings.clear()
            self._follow_ups.clear()

    def _activate(self) -> None:
        """There is something to lose from now on. A first write shows that, should we be killed."""
        if self._conclusion is None:  # a worker's threads may outlast its finalisers
            self._status = None
        if not self._is_active:
            self._is_active = True
            if is_worker():
                at_worker_exit(self._finish_child)
            self._write(self._journal.update)
        self._signals.catch()

    def before_attack(self) -> None:
        from ..handwritten.observing import queries

        if discovery := queries.current_listener():
            discovery.before_weights_change(())

    def admit(self, place: Hashable, samples: int) -> None:
        self._activate()
        if self.plan.max_samples and self._admitted[place] >= self.plan.max_samples:
            self._refuse()
        self._admitted[place] += samples

    def _refuse(self) -> None:
        if workers.is_in_pool():
            message = "--max-samples cannot end a worker of a Pool, which would wait for ever"
            self.session.warn_once("max-samples", message)
            return
        if threading.get_ident() in self._refused and not self._is_closing and not is_worker():
            flush_streams()  # the program has swallowed the exception
            self.close(Ending(error=Enough()))
            atexit._run_exitfuncs()
            exits.leave(self.end(Ending(error=Enough())))
        self._refused.add(threading.get_ident())
        raise Enough if self._conclusion else SystemExit(0)

    def measured(self, call: "Measurement") -> None:
        if self._scorings and self._follow_ups:
            for discovery in list(self._discoveries):
                discovery.unaccounted.note_attacked(call.state.modules)
            self._scorings.remember(call)
            self._follow_ups.add(call)

    def before_change(self, weights: Iterable[object]) -> None:
        if self._follow_ups:
            self._follow_ups.run(set(map(id, weights)))

    def after_call(self) -> None:
        self._activate()
        self._write(self._journal.update)

    def _write(self, step: Callable[[], None]) -> None:
        try:
            with self._signals.held(), LOCK:
                if self._status is None:
                    step()
        except Exception as error:
            if not self._is_closing:
                raise_if_interruption(error)
            if self._options.strict and not isinstance(error, OSError):
                raise
            if not self._has_warned and not self._is_closing:
                self._has_warned = True
                tell(f"the report cannot be kept up to date: {explain(error)}")

    def _save_so_far(self, report: Report) -> None:
        if self._conclusion:
            self._conclusion.save_so_far(report)
        else:
            parts.save(report, self._part, self.plan)

    def close(self, ending: Ending) -> None:
        """Measure the attacks that are open, and unless the ending is abrupt, follow all up."""
        self._is_closing = True
        for discovery in self._discoveries:
            with suppress(Enough, SystemExit):
                if ending.abrupt:
                    discovery.interrupt()
                else:
                    discovery.finish(ending.error if isinstance(ending.error, Exception) else None)
        if self._is_active and self._follow_ups and not ending.abrupt:
            self._write(self._journal.catch_up)  # since what follows may take hours
            self._follow_ups.run()

    def end(self, ending: Ending) -> int:
        """Save what there is, once. Returns the process's exit status."""
        if self._status is not None or not self._is_active:
            return ending.status or self._status or 0
        with self._signals.held():
            self._status, report = ending.status, self._last_report(ending)
            if self._conclusion:
                self._status = self._conclusion.reach(report, ending.status)
            else:
                try:
                    parts.save(report, self._part, self.plan)
                except (OSError, ReportError) as error:
                    tell(f"a child process's part was not saved: {explain(error)}")
        return self._status

    def finish(self, ending: Ending) -> int:
        """`close` and `end`. A worker's pool terminates it meanwhile, so that has to wait."""
        with self._signals.held() if is_worker() else nullcontext():
            try:
                if self._status is None and not (ending.abrupt and self._is_closing):
                    self.close(ending)
            finally:
                status = self.end(ending)
        return status

    def _last_report(self, ending: Ending) -> Report:
        if self._refused and not ending.event:
            ending = Ending(error=Enough())
        cause = ending.cause("a child process" if self._conclusion is None else "the program")
        report = self._journal.latest  # if another thread is in the middle of a long measurement
        if LOCK.acquire(timeout=PATIENCE_SECONDS if ending.abrupt else -1):
            try:
                report = report_of(self.session)
            finally:
                LOCK.release()
        return self._journal.labelled(report, cause, partial=cause is not None)

    def _finish_child(self) -> None:
        self.finish(Ending.by_error(sys.exc_info()[1] or getattr(sys, "last_value", None)))

    def _on_exit(self, status: int) -> int:
        return self.finish(Ending.by_status(status, abrupt=status != 0))

    def _before_exec(self, command: exits.Command) -> exits.Command:
        conclusion = self._conclusion
        if conclusion is None or self._status is not None or _is_ioaf_run(command[1]):
            if conclusion is None or self.session.calls:
                self.finish(Ending())
            return command
        self.close(Ending())
        self._conclusion = None  # so ours becomes one of the parts
        self.end(Ending())
        return successor.supervised(command, conclusion)


def flush_streams() -> None:
    """So that the program's output comes before our summary."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()


def start(plan: Plan) -> Process:
    run = uuid.uuid4().hex[:6]
    process = Process(plan, run, Conclusion.of(plan, run))
    os.environ["IOAF_RUN"] = json.dumps([run, asdict(plan)])
    path = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    process.start()
    return process


def start_as_child() -> None:
    if not _is_ioaf_run(sys.orig_argv):
        run, fields = json.loads(os.environ["IOAF_RUN"])
        Process(Plan(**fields), run, None).start()


def _is_ioaf_run(arguments: list[str]) -> bool:
    """A run inside a run sets itself up."""
    words = [Path(each).name for each in arguments]
    return any(pair in {("ioaf", "run"), ("ioaf_adapters", "run")} for pair in pairwise(words))
