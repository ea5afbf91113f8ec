"""The choice of a readable unit for a dose: 73 pM instead of 7.31e-5 µM."""

import re
from dataclasses import dataclass
from typing import Self

import numpy as np
import xarray as xr

from eadrm_dist.core.units import convert_doses, parse_unit
from eadrm_dist.plots.curves import get_dose_unit
from eadrm_dist.plots.text_formatting import format_censored_dose

SI_PREFIXES = ("", "m", "µ", "n", "p", "f")
CONCENTRATION_UNIT = re.compile(rf"[{''.join(SI_PREFIXES)}]?(M|g/[mµ]?L)")
MIN_MANTISSA = 0.9995  # rounds to 1 at three significant figures


@dataclass(frozen=True)
class DoseUnits:
    """A screen's dose unit (`stored`), and the size in it of each unit for display (`factors`), largest first."""

    stored: str
    factors: dict[str, float]

    @classmethod
    def from_dataset(cls, fitted: xr.Dataset) -> Self:
        """Offer every SI prefix for a concentration, and only the stored unit for any other dose."""
        stored = get_dose_unit(fitted) or ""
        if not (match := CONCENTRATION_UNIT.fullmatch(parse_unit(stored).symbol)):
            return cls(stored, {stored: 1.0})
        symbols = [prefix + match[1] for prefix in SI_PREFIXES]
        return cls(stored, {symbol: float(convert_doses(np.array(1.0), symbol, stored)) for symbol in symbols})

    def select_unit(self, dose: float) -> tuple[str, float]:
        """Return the symbol and factor of the largest unit in which `dose` is at least 1, or else the stored unit."""
        units = ((symbol, factor) for symbol, factor in self.factors.items() if dose >= MIN_MANTISSA * factor)
        return next(units, (self.stored, 1.0))

    def format_dose(self, dose: float, relation: str = "=") -> str:
        """Format `dose` with its censoring `relation` and a readable unit. NaN gives an empty string."""
        symbol, factor = self.select_unit(dose)
        number = format_censored_dose(relation, dose / factor)
        return number and f"{number} {symbol}".rstrip()
