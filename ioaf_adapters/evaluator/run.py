"""Conducts one `ioaf evaluate`, from the clean pass to the saved report and proof."""

import hashlib
import shutil
from itertools import pairwise
from typing import Any

from torch import Tensor

from .._version import __version__
from ..core.progress import bar
from ..evaluation.session import versions
from ..reporting import Report, tell
from ..reporting.answer import counted
from ..reporting.data import Run
from ..sources.frameworks import TITLES
from ..sources.subject import Subject
from .chunks import ChunkRepairer, chunk_starts
from .clean_pass import CleanPass, CleanScorer
from .fit import certified_flags, check_ball, check_range
from .plausibility import doubt_about, findings_on
from .progress_folder import ProgressFolder
from .ranks import Ranks
from .request import Refusal, Request


class Evaluator:
    """One rank's part in the evaluation of a model on a test set.

    After `run`, `why_no_proof` says why a proof that was asked for could not be made, if so.
    """

    def __init__(self, subject: Subject, request: Request, ranks: Ranks) -> None:
        self._subject = subject
        self._request = request
        self._ranks = ranks
        self._folder = ProgressFolder(request.output)
        self._shows_progress = request.progress and ranks.is_first
        self.why_no_proof: str | None = None

    def run(self) -> Report | None:
        """Evaluate. The first rank saves the files and returns the report, and the others None."""
        if not self._ranks.is_first:
            self._attack(self._prepared())
            return None
        with self._folder.held():
            repairer = self._prepared()
            self._attack(repairer)
            report = Report(
                repairer.joined(), Run(command=self._request.command, versions=versions())
            )
            report.save(self._request.output)
            if self._request.proof:
                try:
                    report.save_proof(self._request.proof)
                except ValueError as error:
                    self.why_no_proof = str(error)
            self._folder.clear()  # If a file could not be saved, the next run only saves it.
        return report

    def _tell(self, message: str) -> None:
        if self._ranks.is_first:
            tell(message)

    def _prepared(self) -> ChunkRepairer:
        """Check all that can be checked without an attack, and open the stored run or a new one."""
        subject = self._subject
        request = self._request
        size = f"{counted(len(subject), 'sample')} of shape {tuple(subject.example.shape)}"
        place = f"in {TITLES[subject.framework]}" if subject.framework else f"on {subject.device}"
        self._tell(f"evaluating {subject.name} on {size}, {place}")
        for note in subject.notes:
            self._tell(note)
        check_ball(request, subject.example.numel())
        certified = certified_flags(request, subject)
        scorer = CleanScorer(subject, request)
        if scorer.mixes_rows and (request.proof or request.certified):
            raise Refusal(
                "this model's scores depend on the batch, so no sample can be proved or certified "
                "by itself: leave --proof and --certified out"
            )

        step = subject.batch_size if scorer.mixes_rows else 1  # A chunk must end with a batch.
        starts = chunk_starts(subject, request.chunk_size, self._ranks.count, step=step)
        with bar("scoring the clean inputs", self._shows_progress) as show:
            clean = scorer.whole_pass(self._chunks(starts), self._ranks, show)
        check_range(request, clean)
        identity = _identity(subject, request, scorer, clean, certified)

        def begin() -> list[int]:
            self._check_clean_accuracy(clean, scorer)
            self._warn_of_full_disk(clean)
            if request.restart:
                self._folder.clear()
            return self._folder.begin(identity, scorer.first_margins(), starts)

        chunks = self._chunks(self._ranks.from_first("starts", begin))
        if not self._folder.path.is_dir():
            raise Refusal(f"this rank cannot see {self._folder.path}: give -o in a shared folder")
        return ChunkRepairer(subject, request, self._folder, chunks, findings_on(clean), certified)

    def _chunks(self, starts: list[int]) -> list[range]:
        return [range(start, end) for start, end in pairwise([*starts, len(self._subject)])]

    def _check_clean_accuracy(self, clean: CleanPass, scorer: CleanScorer) -> None:
        correct = clean.correct
        counts = f"{correct.sum():,} of {len(correct):,}"
        if scorer.is_random:
            counts += ", in one pass of this random model"
        tell(f"the clean accuracy is {correct.mean():.1%} ({counts})")
        if not self._request.checks_clean_accuracy:
            return
        with bar("checking the clean accuracy", self._shows_progress) as show:
            doubt = doubt_about(clean, self._subject, scorer, show)
        if doubt:
            raise Refusal(
                f"that accuracy seems to come from a mistake, so nothing was attacked. {doubt}. "
                "To go on all the same, give --no-clean-check"
            )

    def _warn_of_full_disk(self, clean: CleanPass) -> None:
        if not self._request.proof:
            return
        points = int(clean.correct.sum()) * len(self._request.eps)
        size = points * self._subject.example.numel() * self._subject.example.element_size()
        free = shutil.disk_usage(self._folder.path).free
        if 2 * size > free:  # The chunks' examples stay until the proof is written.
            tell(
                f"the proof may take {size / 1e9:.1f} GB, and twice that while it is made, but "
                f"only {free / 1e9:.1f} GB are free"
            )

    def _attack(self, repairer: ChunkRepairer) -> None:
        count = len(repairer.chunks)

        def chunks_left() -> list[int]:
            left = [chunk for chunk in range(count) if not self._folder.report_of(chunk).exists()]
            if self._folder.has_progress:
                done = len(self._subject) - sum(len(repairer.chunks[chunk]) for chunk in left)
                finished = f", where {counted(done, 'sample')} are finished" if done else ""
                tell(f"resuming from {self._folder.path}{finished}")
            return left

        left = self._ranks.from_first("chunks left", chunks_left)
        with bar("attacking", self._shows_progress) as show:
            self._ranks.share("attack", left, repairer.repair_chunk, show)
        self._ranks.wait_for_all("end")


def _identity(
    subject: Subject,
    request: Request,
    scorer: CleanScorer,
    clean: CleanPass,
    certified: Tensor | None,
) -> dict[str, Any]:
    """Return all that decides the result, under the words by which a message names it."""
    flags = None if certified is None else hashlib.sha256(certified.numpy().tobytes()).hexdigest()
    return {
        "model": scorer.model_digest,
        "data": clean.digest,
        "--eps": request.eps,
        "--norm": request.norm,
        "--bounds": request.bounds and list(request.bounds),
        "--reject": getattr(request.reject, "__name__", str(request.reject)),
        "--certified": flags,
        "--budget": request.budget,
        "--seed": request.seed,
        "--batch-size": subject.batch_size,
        "--chunk-size": request.chunk_size,
        "--name": request.name or subject.name,
        "--pictures": request.pictures,
        "--proof": request.proof is not None,
        "release of ioaf": __version__,
    }
