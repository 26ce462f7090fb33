"""Sets up one process of the run, the first or a child."""

import atexit
import json
import os
import sys
import uuid
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import wrapt

from ..adapters.registry import integrations
from ..evaluation.options import Options, StatedThreat, parse_norm, parse_thresholds
from ..evaluation.session import Observer
from ..patching.registry import REGISTRY
from ..reporting import Report, warn
from . import imports, journal, shims
from .plan import Plan

if TYPE_CHECKING:  # these import torch
    from ..evaluation.measure import Measurement
    from ..handwritten.discovery import Discovery
    from .follow_ups import FollowUps
    from .transfer import Transfers


class Enough(BaseException):
    """Ends the program once it has attacked --max-samples samples."""


class Process(Observer):
    def __init__(self, plan: Plan, run: str, path: Path) -> None:
        self.plan, self.run = plan, run
        self.session = REGISTRY.process.session
        self.journal = journal.Journal(self.session, plan, path)
        bounds = (plan.bounds[0], plan.bounds[1]) if plan.bounds else None
        p = parse_norm(plan.norm) if plan.norm else None
        self.session.stated = StatedThreat(p, plan.eps, bounds)
        self._options = Options(
            fix=plan.fix,
            probes=not plan.no_probes,
            reject=plan.reject,
            strict="IOAF_STRICT" in os.environ,
            thresholds=parse_thresholds(plan.threshold),
        )
        self._admitted: Counter[Hashable] = Counter()
        self._discoveries: list[Discovery] = []
        self._transfers: Transfers | None = None
        self._follow_ups: FollowUps | None = None
        self._is_child = self._awaits_finaliser = False

    def start(self) -> None:
        self.session.observer, REGISTRY.under_ioaf_run = self, True
        REGISTRY.watch(dict.fromkeys(integrations(), self._options))
        imports.install(self.plan.watch)
        if self.plan.legacy:
            shims.restore_old_names()
        if self.plan.cpu:
            shims.hide_gpus()
        wrapt.register_post_import_hook(self._with_torch, "torch")
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def _with_torch(self, _: Any) -> None:
        """Runs inside the program's import of torch, which must not fail because of us."""
        try:
            self._discover()
        except Exception as error:
            if self._options.strict:
                raise
            warn(f"hand-written attacks cannot be watched on this torch: {error!r}")

    def _discover(self) -> None:
        from ..handwritten import queries
        from ..handwritten.discovery import Discovery
        from ..patching import module_calls
        from .follow_ups import FollowUps
        from .transfer import Transfers

        self._follow_ups = FollowUps(self.plan, self.session)
        self._transfers = transfers = Transfers(self.session, self._follow_ups.add)

        def discovery() -> Discovery:
            self._discoveries.append(Discovery(self.session, self._options, transfers.on_query))
            return self._discoveries[-1]

        queries.listen_always(discovery)
        module_calls.hook()

    def _forked(self) -> None:
        """The parent's evaluations are the parent's to report."""
        self.session.clear()
        self._admitted.clear()
        for discovery in self._discoveries:
            discovery.forget()
        if self._transfers and self._follow_ups:
            self._transfers.clear()
            self._follow_ups.clear()
        self.journal.path = journal.child_path(Path(self.plan.output), self.run)
        self.finish_at_exit()

    def finish_at_exit(self) -> None:
        if not self._is_child:
            atexit.register(self._finish_child)
        self._is_child = True
        self._awaits_finaliser = True

    def _finish_child(self) -> None:
        if self._is_child:
            report = self.finish(None, sys.exc_info()[1] or getattr(sys, "last_value", None))
            if report.evaluations:
                self.journal.save(report, is_child=True)
            self._is_child = False

    def before_attack(self) -> None:
        from ..handwritten import queries

        if discovery := queries.current_listener():
            discovery.before_weights_change(())

    def admit(self, place: Hashable, samples: int) -> None:
        if self._is_child and self._awaits_finaliser and "multiprocessing" in sys.modules:
            # Its workers leave through os._exit, past atexit, but run these first.
            self._awaits_finaliser = False
            from multiprocessing import util

            util.Finalize(None, self._finish_child, exitpriority=100)
        if self.plan.max_samples and self._admitted[place] >= self.plan.max_samples:
            raise SystemExit(0) if self._is_child else Enough
        self._admitted[place] += samples

    def measured(self, call: "Measurement") -> None:
        if self._transfers and self._follow_ups:
            self._transfers.remember(call)
            self._follow_ups.add(call)

    def before_change(self, weights: Iterable[object]) -> None:
        if self._follow_ups:
            self._follow_ups.run(set(map(id, weights)))

    def after_call(self) -> None:
        try:
            self.journal.update(self._is_child)
        except OSError as error:
            self.session.warn_once("journal", f"the report cannot be kept up to date: {error}")

    def finish(self, ended_by: str | None, error: BaseException | None) -> Report:
        """Close what is open. `ended_by` says what cut the run short, if anything did."""
        interrupted = error is not None and not isinstance(error, Exception | SystemExit | Enough)
        for discovery in self._discoveries:
            try:
                if interrupted:
                    discovery.interrupt()
                else:
                    discovery.finish(error if isinstance(error, Exception) else None)
            except (Enough, SystemExit):
                continue
        if self._follow_ups and not interrupted:
            self._follow_ups.run()
        crashed = self._is_child and isinstance(error, Exception)
        return self.journal.report(ended_by, partial=ended_by is not None or crashed)


def start(plan: Plan) -> Process:
    run = uuid.uuid4().hex[:6]
    process = Process(plan, run, Path(plan.output))
    os.environ["IOAF_RUN"] = json.dumps([run, asdict(plan)])
    path = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, path))
    process.start()
    return process


def start_as_child() -> None:
    if _is_ioaf_run():
        return
    run, fields = json.loads(os.environ["IOAF_RUN"])
    plan = Plan(**fields)
    process = Process(plan, run, journal.child_path(Path(plan.output), run))
    process.start()
    process.finish_at_exit()


def _is_ioaf_run() -> bool:
    """A run inside a run sets itself up."""
    words = [Path(each).name for each in sys.orig_argv]
    return any(pair in {("ioaf", "run"), ("ioaf_adapters", "run")} for pair in pairwise(words))
