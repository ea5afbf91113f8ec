"""Tables 6 and 7: sensitivity to the starting EC50."""

from typing import Any

import numpy as np

import eadrm_dist as ed
from benchmarks.paper.design import (
    SEEDS,
    TRUE_VALUES,
    MarkdownTables,
    compute_errors,
    format_numbers,
    format_table,
    simulate_sample,
)
from benchmarks.paper.solvers import fit_from_start, solve_gauss_newton, solve_trust_region
from benchmarks.peers.problem import get_solutions

STARTING_EC50S = (1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1.0, 10.0)
PUBLISHED_R2 = {
    "*Paper: its method*": (0.99964070, 0.99994730, 0.99996639, 0.99999178, 0.99995316, 0.99990717, 0.999820964),
    "*Paper: NL2SOL*": (np.nan, np.nan, 0.998632603, 0.998632603, np.nan, np.nan, np.nan),
    "*Paper: Gauss-Newton*": (np.nan, np.nan, np.nan, 0.998632603, np.nan, np.nan, np.nan),
}
WIDE_BOUNDS = {"location": (1e-12, 1e12)}  # the default domain would clip the extreme starting values


def tabulate_start_sensitivity() -> MarkdownTables:
    """Tabulate each method's R² and errors on a noiseless curve, from each of `STARTING_EC50S`."""
    sample = simulate_sample(1, noise=None, replicates=1)

    def fit_ll4(**settings: Any) -> np.ndarray:
        return get_solutions(ed.fit(sample.to_screen(), models=["ll4"], **settings))

    solutions_by_method = {  # for each start, a solution from each seed
        "Paper method": [
            np.concatenate(
                [fit_ll4(method="paper", start={"location": start}, bounds=WIDE_BOUNDS, seed=seed) for seed in SEEDS]
            )
            for start in STARTING_EC50S
        ],
        "Default method (takes no start)": [fit_ll4()] * len(STARTING_EC50S),
        "Trust region": [fit_from_start(solve_trust_region, sample, start) for start in STARTING_EC50S],
        "Gauss-Newton": [fit_from_start(solve_gauss_newton, sample, start) for start in STARTING_EC50S],
    }
    r2 = {
        name: [sample.compute_r2(solution) for solution in solutions] for name, solutions in solutions_by_method.items()
    }
    paper_r2 = r2.pop("Paper method")
    fitness = {
        "Paper method, default seed": [seed_r2[0] for seed_r2 in paper_r2],
        "Paper method, median seed": np.median(paper_r2, axis=1),
        "Paper method, worst seed": np.min(paper_r2, axis=1),
        **{name: np.ravel(values) for name, values in r2.items()},
        **PUBLISHED_R2,
    }
    bias = [
        (
            name,
            quantity,
            *format_numbers([np.median(compute_errors(solution)[:, column]) for solution in solutions], "z.5f"),
        )
        for name, solutions in solutions_by_method.items()
        for column, quantity in enumerate(TRUE_VALUES)
    ]
    start_labels = format_numbers(STARTING_EC50S, "g")
    return {
        "start-fitness": format_table(
            ("R² from EC50", *start_labels), [(name, *format_numbers(row, ".5f")) for name, row in fitness.items()]
        ),
        "start-bias": format_table(("Error from EC50", "", *start_labels), bias),
    }
