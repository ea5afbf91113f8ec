"""Target responses, which define the doses that are reported: an ECx, an IC or a benchmark dose."""

from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray, IntArray
from eadrm_dist.models.curves import Curves


class ResponseTarget(NamedTuple):
    """The response `baseline` × a curve's baseline + `plateau` × its plateau + `offset`.

    `baseline` and `offset` are each a scalar, or have one value per curve.
    """

    baseline: Any
    plateau: float
    offset: Any

    @classmethod
    def from_effect_fraction(cls, fraction: float) -> ResponseTarget:
        """Return the target of an ECx: `fraction` of the way from the baseline to the plateau."""
        return cls(1 - fraction, fraction, 0.0)

    @property
    def is_ec50(self) -> bool:
        """Whether the target is halfway between the baseline and the plateau."""
        return self.plateau == 0.5

    def take(self, rows: IntArray | slice) -> ResponseTarget:
        """Return the target of the curves in `rows`."""
        return ResponseTarget(*(field[rows] if np.ndim(field) else field for field in self))  # type: ignore[index]

    def find_dose(self, curves: Curves) -> FloatArray:
        """Return the dose at which each of the `curves` crosses the target, or infinity if it never does."""
        if self.plateau:
            dose = curves.compute_effective_dose(self.plateau)
        else:
            baseline, _ = curves.family.compute_levels(curves.parameters)
            dose = curves.find_first_crossing(self.baseline * baseline + self.offset)
        return np.where(np.isnan(dose), np.inf, dose)


EC50_TARGET = ResponseTarget.from_effect_fraction(0.5)
