"""CPU time a curve of the default fit, on designs beyond one shared dilution series: python benchmarks/designs.py"""

import time
import timeit
from collections.abc import Iterator
from functools import partial

import numpy as np
import xarray as xr

import eadrm_dist as ed

CURVE_COUNT = 50_000


def flatten_screen(screen: xr.Dataset) -> xr.Dataset:
    """Return `screen` with one dimension `point`, and a copy of the doses for each curve."""
    dose, response = (
        array.values.reshape(len(array), -1) for array in xr.broadcast(screen.response, screen.dose)[::-1]
    )
    return xr.Dataset({"dose": (("curve", "point"), dose.copy()), "response": (("curve", "point"), response.copy())})


def iter_designs() -> Iterator[tuple[str, xr.Dataset]]:
    """Yield the name and a simulated screen of each design."""
    rng = np.random.default_rng(0)
    shared_doses = ed.simulate(CURVE_COUNT)
    per_curve_doses = flatten_screen(shared_doses)
    yield "8 shared doses", shared_doses
    yield (
        "each curve its own doses",
        per_curve_doses.assign(dose=per_curve_doses.dose * rng.lognormal(size=(CURVE_COUNT, 1))),
    )
    yield (
        "10% gaps",
        shared_doses.assign(response=shared_doses.response.where(rng.random(shared_doses.response.shape) > 0.1)),
    )
    yield "4 replicates", ed.simulate(CURVE_COUNT, replicates=4)
    long_curves = flatten_screen(ed.simulate(10, doses=20, replicates=30))
    yield "ten 600-point curves among them", xr.concat([per_curve_doses.pad(point=(0, 592)), long_curves], "curve")
    yield "16 doses", ed.simulate(CURVE_COUNT, doses=16)
    yield "80 doses", ed.simulate(CURVE_COUNT // 5, doses=80)


def main() -> None:
    """Print the least CPU time for each curve over three fits of each design."""
    ed.fit(ed.simulate(5000))
    for name, screen in iter_designs():
        seconds = min(timeit.repeat(partial(ed.fit, screen), timer=time.process_time, number=1, repeat=3))
        print(f"{name}: {seconds / screen.sizes['curve'] * 1e6:.1f} µs")


if __name__ == "__main__":
    main()
