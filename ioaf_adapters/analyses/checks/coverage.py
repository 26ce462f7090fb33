"""Refuses a segmentation in the analyses that count each sample as either broken or robust.

Those are the three checks, the search and the robustness curve. An image is robust by degrees, so
their figures would be the share of images that keep a single right pixel.
"""

from ...attacks import Problem


def refuse_segmentation(problem: Problem, analysis: str) -> None:
    """Raise a `ValueError` if the problem is a segmentation. `analysis` is the function's name."""
    if problem.goal.is_by_pixel:
        raise ValueError(
            f"{analysis} does not take a segmentation, since an image is seldom broken as a whole. "
            "repair and check_examples cover that task. Or define a success for each image with "
            "margin="
        )
