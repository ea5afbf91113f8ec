"""Table 8: how often each criterion finds a true ll3."""

import itertools

from scipy import stats

import eadrm_dist as ed
from benchmarks.paper.design import METHODS, MODELS, MarkdownTables, format_table, simulate_sample

CURVE_COUNT = 1_000
CRITERIA = {"aic": "AIC", "bic": "BIC", "r2": "R²"}
PUBLISHED_PERCENTAGES = {  # percent of each model, by criterion
    0.01: ((97, 3, 0, 0), (0, 65, 31, 4), (0, 25, 67, 8)),
    0.1: ((99, 1, 0, 0), (0, 52, 38, 10), (0, 43, 52, 5)),
}


def tabulate_selection_frequencies() -> MarkdownTables:
    """Tabulate how often each criterion selects each model, by noise level, method and number of points."""
    rows = []
    for noise, published in PUBLISHED_PERCENTAGES.items():
        for (name, method), replicates in itertools.product(METHODS.items(), (1, 4)):
            screen = simulate_sample(CURVE_COUNT, stats.norm(scale=noise), replicates, bottom=0.0).to_screen()
            selected_models = (
                ed.fit(screen, method=method, models=MODELS, criterion=criterion)["model"] for criterion in CRITERIA
            )
            percentages = [
                [round(100 * float((names == model).mean())) for model in MODELS] for names in selected_models
            ]
            rows.append((noise, name, screen.sizes["point"], *map(_format_percentages, percentages)))
        rows.append((noise, "*Paper*", "", *map(_format_percentages, published)))
    return {"selection": format_table(("Noise SD", "", "Points", *CRITERIA.values()), rows)}


def _format_percentages(percentages: list[int] | tuple[int, ...]) -> str:
    return "{} / **{}** / {} / {}".format(*percentages)
