"""How often each model reaches the optimum of a many-start SciPy fit, and what it costs beside `ll5`.

python -m benchmarks.models optimum [--models ln4,bc5] [--curves 200] [--doses 8]
python -m benchmarks.models cost    [--models ln4,bc5] [--curves 20000] [--doses 8]
"""

import argparse
import time

import numpy as np

import eadrm_dist as ed
from eadrm_dist.models import MODELS
from eadrm_dist.models.family import Model
from tests.models.oracle import MAX_RSS_RATIO, compute_rss_ratios, make_mixed_screen


def measure_fit_seconds(model: Model, curve_count: int, dose_count: int) -> float:
    """Return the least CPU time of a whole fit in four runs, of which the first compiles."""
    screen = make_mixed_screen(model, curve_count, dose_count)
    times = []
    for _ in range(4):
        start = time.process_time()
        ed.fit(screen, models=[model.name])
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    """Print the table of the requested measure."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=["optimum", "cost"])
    parser.add_argument("--models", default=",".join(name for name, model in MODELS.items() if model.family.genes))
    parser.add_argument("--curves", type=int)
    parser.add_argument("--doses", type=int, default=8)
    options = parser.parse_args()
    models = [MODELS[name] for name in options.models.split(",")]
    if options.measure == "optimum":
        print("| Model | Within 1% of SciPy | Over 1% better |\n|---|---|---|")
        for model in models:
            ratios = compute_rss_ratios(model, options.curves or 200, options.doses)
            optimal_fraction, better_fraction = np.mean(ratios <= MAX_RSS_RATIO), np.mean(ratios < 1 / MAX_RSS_RATIO)
            print(f"| `{model.name}` | {optimal_fraction:.1%} | {better_fraction:.1%} |", flush=True)
    else:
        size = options.curves or 20_000, options.doses
        ll5_seconds = measure_fit_seconds(MODELS["ll5"], *size)
        print("| Model | CPU time over that of `ll5` |\n|---|---|")
        for model in models:
            print(f"| `{model.name}` | {measure_fit_seconds(model, *size) / ll5_seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
