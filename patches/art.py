"""ART returns one array: PGD's last iterate, or APGD's random start where it failed."""

import numpy as np

from ioaf_adapters.tracing.best_point import Fix


def write_back(result: np.ndarray, fixes: list[Fix]) -> np.ndarray:
    (fix,) = fixes
    changed = fix.changed.cpu().numpy()
    result = result.copy(order="K")  # it may be the user's own input array
    result[changed] = fix.points.cpu().numpy()[changed]
    return result
