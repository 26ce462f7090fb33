"""The result of `robustness_curve`. Like every `Result`, it prints, and shows in a notebook."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...reporting import Result
from ..checks.results import as_numbers, finite_or_none

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, repr=False, eq=False)
class RobustnessCurve(Result):
    """The result of `robustness_curve`.

    norm: the norm of the distances, such as "L2".
    distances: each sample's distance to its nearest adversarial example, shape (n,). It is 0 for a
        misclassified sample, and infinite if no example was found.
    adversarials: those examples as the model takes them, in the shape of x. A sample without one
        has its input.
    perturbations: under a manipulation h, the delta of each sample. `adversarials` is h(x, delta).
    interrupted: whether Ctrl-C ended the search early.
    cut_short: whether `seconds` ended it early.
    queries: the rows that this call sent through the model.
    passes: the batches that those were in.
    """

    norm: str
    distances: "Tensor"
    adversarials: "Tensor"
    interrupted: bool
    cut_short: bool
    queries: int
    passes: int
    perturbations: "Tensor | None" = None

    def accuracy(self, eps: Any) -> Any:
        """Return the share of samples with no known adversarial example within `eps`.

        A number gives a number, and a list or an array of radii gives a NumPy array of that shape.
        """
        import numpy as np  # Importing this package must not import it.

        radii = np.asarray(eps.tolist() if hasattr(eps, "tolist") else eps)
        if radii.dtype.kind not in "iuf":
            raise TypeError(f"eps must be a number, or a list or an array of them, not {eps!r:.60}")
        if not (radii >= 0).all():
            raise ValueError(f"eps must be 0 or more, not {eps!r:.60}")
        distances = np.array(as_numbers(self.distances))
        found = np.sort(distances[np.isfinite(distances)])
        shares = (len(distances) - np.searchsorted(found, radii, side="right")) / len(distances)
        return shares if radii.ndim else float(shares)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON can hold them. An infinite distance is None."""
        plain = super().to_dict() | {"distances": finite_or_none(self.distances)}
        del plain["perturbations"]
        return plain

    def to_csv(self) -> str:
        """Return the accuracy in percent at each eps where it falls, as CSV."""
        return self.report.curves_to_csv()

    def to_latex(self) -> str:
        """Return the curve as a figure for LaTeX, which needs the package pgfplots."""
        return self.report.curves_to_latex()

    def to_svg(self) -> str:
        """Return the curve as the text of an SVG file."""
        return self.report.curves_to_svg()

    def __repr__(self) -> str:
        return f"<RobustnessCurve: {self.norm} distances of {len(self.distances)} samples>"
