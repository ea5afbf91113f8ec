"""Simulated viability screens, with their true parameters."""

from typing import Any

import numpy as np
import xarray as xr
lazy import dask.array as da

from eadrm_dist.core.points import FloatArray
from eadrm_dist.core.screen import MAX_POINTS_PER_CURVE
from eadrm_dist.errors import SettingsError
from eadrm_dist.models.curves import Curves
from eadrm_dist.models.logistic import LL4
from eadrm_dist.option_types import IntegerOption, parse_option
from eadrm_dist.settings import Settings

CURVES_PER_RANDOM_STREAM = 4_096  # fixed, so that the values do not depend on chunking
POINTS_PER_CHUNK = 2**19
MAX_IN_MEMORY_POINTS = 2**25  # responses
DOSE_RANGE = (1e-3, 10.0)
TRUE_PARAMETER_NAMES = ("top", "bottom", "location", "slope")


def simulate(
    curves: int,
    doses: int = 8,
    replicates: int = 1,
    seed: int = 0,
    *,
    noise: float = 0.05,
    active: float = 0.6,
    chunks: int | None = None,
) -> xr.Dataset:
    """Simulate a screen of viabilities, whose active curves are `ll4` curves that fall from 1.

    Parameters
    ----------
    curves : int
        The number of curves.
    doses : int
        The number of doses per curve, evenly spaced in log dose from 0.001 to 10 µM.
    replicates : int
        The number of points at each dose.
    seed : int
        The random seed, which determines every value.
    noise : float
        The SD of the Gaussian noise.
    active : float
        The fraction of curves that have a true effect.
    chunks : int, optional
        The number of curves per chunk. If it is given, or if the screen is very large, the screen is Dask-backed and
        can be larger than memory.

    Returns
    -------
    xarray.Dataset
        The screen, with each curve's true parameters as `true_location`, `true_active` and so on.

    Examples
    --------
    >>> ed.simulate(1000, doses=10, replicates=2).response.size
    20000
    """
    _validate_arguments(curves, doses, replicates, seed, noise, active)
    dose = np.geomspace(*DOSE_RANGE, doses)
    design: dict[str, Any] = {"dose": dose, "replicates": replicates, "seed": seed, "noise": noise, "active": active}
    if chunks is None and curves * doses * replicates <= MAX_IN_MEMORY_POINTS:
        table = _simulate_rows(np.arange(curves), **design)
    else:
        column_count = len(TRUE_PARAMETER_NAMES) + doses * replicates
        rows = da.arange(curves, chunks=chunks or max(POINTS_PER_CHUNK // (doses * replicates), 1))
        table_chunks = (rows.chunks[0], column_count)
        table = rows.map_blocks(_simulate_rows, **design, new_axis=1, chunks=table_chunks, meta=np.empty((0, 0)))

    response = table[:, len(TRUE_PARAMETER_NAMES) :]
    dims: tuple[str, ...] = ("curve", "dose")
    if replicates > 1:
        response = response.reshape(curves, doses, replicates)
        dims = (*dims, "replicate")
    variables: dict[str, Any] = {"response": (dims, response, {"long_name": "viability"})}
    for column, name in enumerate(TRUE_PARAMETER_NAMES):
        attributes = {"long_name": f"true {name}"} | ({"units": "µM"} if name == "location" else {})
        variables[f"true_{name}"] = ("curve", table[:, column], attributes)
    variables["true_active"] = ("curve", table[:, 0] != table[:, 1], {"long_name": "whether there is a true effect"})
    return xr.Dataset(variables, {"dose": ("dose", dose, {"long_name": "dose", "units": "µM"})})


def _validate_arguments(curves: int, doses: int, replicates: int, seed: int, noise: float, active: float) -> None:
    parse_option("curves", IntegerOption(1, 10**10), curves)
    parse_option("doses", IntegerOption(1, MAX_POINTS_PER_CURVE), doses)
    parse_option("replicates", IntegerOption(1, MAX_POINTS_PER_CURVE // doses), replicates)
    parse_option("seed", IntegerOption(0, 2**63 - 1), seed)
    if not (noise >= 0 and 0 <= active <= 1):
        raise SettingsError(f"noise must be zero or more and active from 0 to 1, not {noise=} and {active=}.")


def _simulate_rows(
    rows: np.ndarray, dose: FloatArray, replicates: int, seed: int, noise: float, active: float
) -> FloatArray:
    """Simulate the curves with the consecutive indices `rows`. The columns are the true parameters, then responses."""
    stream_size = CURVES_PER_RANDOM_STREAM
    tables = []
    for stream in range(rows[0] // stream_size, rows[-1] // stream_size + 1):
        rng = np.random.default_rng([seed, stream])
        first_row = stream * stream_size
        row_count = min(rows[-1] + 1 - first_row, stream_size)
        is_active = rng.random(stream_size) < active
        parameters = {
            "top": np.ones(row_count),
            "bottom": np.where(is_active, rng.uniform(0, 0.5, stream_size), 1.0)[:row_count],
            "location": 10 ** rng.uniform(-3, 1.3, stream_size)[:row_count],
            "slope": rng.lognormal(0.2, 0.5, stream_size)[:row_count],
        }
        mean = Curves(LL4.family, parameters, Settings()).predict_response(dose[:, None]).T
        response = rng.normal(np.repeat(mean, replicates, axis=1), noise)
        for name in ("location", "slope"):
            parameters[name][~is_active[:row_count]] = np.nan
        tables.append(np.column_stack([*parameters.values(), response])[max(rows[0] - first_row, 0) :])
    return np.concatenate(tables)
