"""Divides the test set into chunks, repairs one chunk, and joins the chunks' results."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..analyses.evaluations import with_repair
from ..analyses.repair import repair
from ..core import unwatched
from ..core.progress import Show, follow_inner_bar
from ..evaluation.illustrations import with_most_telling
from ..reporting import Evaluation, Finding, Report, examples_file, names, with_findings
from ..reporting.combine import concatenated
from ..reporting.proofs import with_proofs
from ..sources.subject import Subject
from .clean_pass import for_model, model_of
from .plausibility import FINDING_CODES
from .progress_folder import ProgressFolder
from .request import Refusal, Request

# A chunk's inputs take at most 256 MB in float32. A repair spends less on each sample of a larger
# chunk, and the test sets of MNIST and CIFAR are one chunk each.
_VALUES_PER_CHUNK = 2**26
_LARGEST_CHUNK = 10_000


def chunk_starts(subject: Subject, largest: int | None, ranks: int, *, step: int) -> list[int]:
    """Return the first sample of each chunk, which is a multiple of `step`.

    The chunks are of about one size, and each rank gets as many, as far as there are samples.
    """
    if largest is None:
        largest = min(_LARGEST_CHUNK, _VALUES_PER_CHUNK // subject.example.numel())
    steps = math.ceil(len(subject) / step)
    chunks_per_rank = math.ceil(steps / max(1, largest // step) / ranks)
    count = min(steps, ranks * chunks_per_rank)
    return [step * (steps * number // count) for number in range(count)]


@dataclass(frozen=True)
class ChunkRepairer:
    """Repairs chunks at every eps, and stores their results in the `folder`.

    `findings` are those on the clean inputs of the whole test set, and `certified` has a flag for
    each of its samples.
    """

    subject: Subject
    request: Request
    folder: ProgressFolder
    chunks: Sequence[range]
    findings: list[Finding]
    certified: Tensor | None

    @property
    def _name(self) -> str:
        return self.request.name or self.subject.name

    def repair_chunk(self, chunk: int, show: Show) -> None:
        """Repair the chunk with this number, and store its report and its examples."""
        x, y = self.subject.samples(self.chunks[chunk])
        x = for_model(x, self.subject)
        evaluations = []
        count = len(self.request.eps)
        for number, eps in enumerate(self.request.eps):
            activity = f"eps {names.distance(eps)}"
            if len(self.chunks) > 1:
                activity = f"chunk {chunk + 1} of {len(self.chunks)}, {activity}"
            with follow_inner_bar(show, activity, number / count, (number + 1) / count):
                evaluations.append(self._repaired(x, y, chunk, number))
        report = Report(evaluations)
        if self.request.proof:
            examples_file.store(report.evaluations, self.folder.examples_of(chunk))
        report.save(self.folder.report_of(chunk))  # This marks the chunk as done, so it comes last.
        for number in range(count):
            self.folder.repair_of(chunk, number).unlink()

    def _repaired(self, x: Tensor, y: Tensor, chunk: int, eps_number: int) -> Evaluation:
        request = self.request
        certified = None if self.certified is None else self.certified[self.chunks[chunk]]
        with unwatched(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ioaf: each rank repairs all its samples")
            try:
                result = repair(
                    model_of(self.subject),
                    x,
                    y,
                    eps=request.eps[eps_number],
                    norm=request.norm,
                    bounds=request.bounds,
                    reject=request.reject,
                    certified=certified,
                    seed=request.seed,
                    budget=request.budget,
                    batch_size=self.subject.batch_size,
                    progress=False,
                    storage=self.folder.repair_of(chunk, eps_number),
                    pictures=request.pictures,
                )
            except ValueError as error:
                raise Refusal(str(error)) from error
        (evaluation,) = result.report.evaluations
        findings = [finding for finding in evaluation.findings if finding.code not in FINDING_CODES]
        return with_findings(
            evaluation,
            [*self.findings, *findings],
            name=self._name,
            full_name="",
            site="the command line",
            examples=evaluation.examples if request.proof else None,
        )

    def joined(self) -> list[Evaluation]:
        """Return an evaluation of the whole test set for each eps, once every chunk is done.

        `Report.combine` would not do, since it counts a sample once if two chunks have it.
        """
        by_chunk = map(self._stored, range(len(self.chunks)))
        evaluations = []
        for parts in zip(*by_chunk, strict=True):
            whole = replace(concatenated(list(parts)), name=self._name, full_name="")
            whole = with_repair(whole, whole.repair, columns={})
            evaluations.append(self._illustrated(whole, parts))
        return _with_examples_of_smaller_balls(evaluations)

    def _illustrated(self, whole: Evaluation, parts: Sequence[Evaluation]) -> Evaluation:
        """Give the whole the most telling loss curves and pictures of any chunk."""
        curves = []
        pictures = []
        for chunk, part in zip(self.chunks, parts, strict=True):
            curves += [replace(curve, sample=chunk[curve.sample]) for curve in part.curves]
            pictures += [replace(image, sample=chunk[image.sample]) for image in part.pictures]
        return with_most_telling(replace(whole, curves=curves, pictures=pictures))

    def _stored(self, chunk: int) -> Sequence[Evaluation]:
        """Return the chunk's evaluations. Their examples stay on disk until a proof needs them."""
        evaluations = Report.load(self.folder.report_of(chunk)).evaluations
        if not self.request.proof:
            return evaluations
        return examples_file.restored(evaluations, self.folder.examples_of(chunk))


def _with_examples_of_smaller_balls(evaluations: list[Evaluation]) -> list[Evaluation]:
    """Let each eps count the examples of the smaller ones, so that the accuracy never rises.

    A report does that by itself only if it can see that the tasks agree, which it cannot without
    bounds, or with a detector. We know that they do.
    """
    no_bounds: list[float | None] = [-math.inf, math.inf]
    alike = [replace(evaluation, bounds=no_bounds, reject=None) for evaluation in evaluations]
    return [
        replace(with_examples, bounds=original.bounds, reject=original.reject)
        for with_examples, original in zip(with_proofs(alike), evaluations, strict=True)
    ]
