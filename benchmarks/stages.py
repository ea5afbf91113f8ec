"""What each stage of the search contributes: python -m benchmarks.stages

The fraction of simulated curves whose RSS is within 1% of the least that any search finds, however thorough.
"""

import numpy as np
import pandas as pd

import eadrm_dist as ed

CURVE_COUNT = 20_000
MAX_RSS_RATIO = 1.01
ABSOLUTE_TOLERANCE = 1e-5  # of the total sum of squares
STAGES = ("Founders", "Generation 1", "Generation 2", "Three steps of refinement", "Refinement", "Finish")


def compute_optimal_fractions(model: str) -> pd.Series:
    """Return the fraction of curves on which `model` has reached the least known RSS after each stage."""
    screen = ed.simulate(CURVE_COUNT, seed=11)
    unexplained_by_stage = 1 - ed.fit(screen, models=[model], history=len(STAGES)).best_r2.to_numpy()
    default, thorough = (
        1 - ed.fit(screen, models=[model], **settings).r2 for settings in ({}, {"effort": 4, "seed": 1})
    )
    unexplained = np.c_[unexplained_by_stage, default, thorough]
    is_optimal = unexplained <= MAX_RSS_RATIO * unexplained.min(axis=1, keepdims=True) + ABSOLUTE_TOLERANCE
    return pd.Series(is_optimal.mean(axis=0), [*STAGES, "The default", "effort=4"])


if __name__ == "__main__":
    table = pd.DataFrame({model: compute_optimal_fractions(model) for model in ("exp", "ll3", "ll4", "ll5")})
    print(table.to_string(float_format="{:.2%}".format))
