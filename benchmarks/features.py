"""Times every feature through Python and the command line, each beside a plain baseline.

python benchmarks/features.py [--sizes 1000,1000000] [--only REGEX] [--no-commands]

Figures are wall seconds with a warm kernel cache. Python works in memory; a command is a whole process on a store.
Ratios are in Python, at the largest size up to 50,000 curves.
"""

import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import xarray as xr
from tabulate import tabulate

import eadrm_dist as ed
from eadrm_dist.models import MODELS
from eadrm_dist.store import create_store, get_fit_status

DOSES = np.r_[0, 30 / 3.0 ** np.arange(8, -1, -1)]
SAMPLE_WELLS_PER_PLATE = 360
WELLS_PER_CONTROL = 12
LINES_PER_COMPOUND = 20
TRIALS_PER_COUNT = 30
MIN_UNREPEATED_SECONDS = 0.1  # a quicker feature is timed again
MIN_UNREPEATED_ROUND_SECONDS = 1
MAX_RATIO_CURVES = 50_000
EADRM_PATH = str(Path(sys.executable).with_name("eadrm"))


class FeatureInputs(NamedTuple):
    """The in-memory screens that the features run on."""

    screen: xr.Dataset
    fitted: xr.Dataset
    counts: xr.Dataset
    replicated: xr.Dataset  # fitted too


class Feature(NamedTuple):
    """A timed operation in Python and as a command, with the name of the feature that it is compared with."""

    name: str
    baseline: str
    run_in_python: Callable[[FeatureInputs], Any]
    command: str
    max_curves: int = 10**9
    screen: str = "screen"  # the field of `FeatureInputs` that its command fits


def make_fit_feature(
    name: str, baseline: str = "fit", max_curves: int = 10**9, screen: str = "screen", **settings: Any
) -> Feature:
    """Define a fit with `settings`."""
    option_values = {
        key: " ".join(f"{parameter}={level}" for parameter, level in value.items())
        if isinstance(value, dict)
        else value
        for key, value in settings.items()
    }
    options = " ".join(f"--{key} {value}" for key, value in option_values.items())
    command = f"fit refit.zarr -q {options}"
    return Feature(
        name, baseline, lambda inputs: ed.fit(getattr(inputs, screen), **settings), command, max_curves, screen
    )


def make_derived_feature(name: str, options: str, function: Callable[[Any], Any], max_curves: int = 10**9) -> Feature:
    """Define a derived result, which `function` computes from the accessor and `eadrm export` from `options`."""
    return Feature(
        name,
        "fit",
        lambda inputs: function(inputs.fitted.eadrm),
        f"export fitted.zarr out.parquet {options}",
        max_curves,
    )


def make_export_feature(suffix: str, baseline: str, max_curves: int = 10**9) -> Feature:
    """Define an export to a file with `suffix`."""
    path = f"out.{suffix}"
    return Feature(
        f"export {suffix}",
        baseline,
        lambda inputs: inputs.fitted.eadrm.export(path),
        f"export fitted.zarr {path}",
        max_curves,
    )


def make_accessor_feature(name: str, function: Callable[[Any], Any], command: str) -> Feature:
    """Define a feature that `function` runs on the accessor of the fitted screen."""
    return Feature(name, "fit", lambda inputs: function(inputs.fitted.eadrm), command)


def evaluate_hill(dose: Any, untreated: Any, change: Any, half: Any, power: Any) -> Any:
    """Return the response of the custom model."""
    return untreated + change / (1 + (half / dose) ** power)


def exclude_and_refit(_: FeatureInputs) -> None:
    """Exclude one point of the fitted store and refit it, and then undo that and refit again."""
    for undo in (False, True):
        ed.exclude("fitted.zarr", {"curve": 0}, dose=DOSES[-1], undo=undo)
        ed.fit_store("fitted.zarr", progress=False)


CUSTOM_MODEL = ed.custom_model(
    "own", evaluate_hill, {"untreated": (0, 200), "change": (-200, 200), "half": (1e-4, 1e4), "power": (0.1, 10)}
)
FEATURES = [
    make_fit_feature("fit"),
    make_fit_feature("estimate best", estimate="best"),
    make_fit_feature("100 groups", group="run"),
    make_fit_feature("counts", screen="counts"),
    make_fit_feature("history 100", max_curves=100_000, history=100),
    Feature(
        "given prior",
        "fit",
        lambda inputs: ed.fit(inputs.screen, prior=inputs.fitted),
        "fit refit.zarr -q --prior fitted.zarr",
    ),
    Feature("custom model", "model ll5", lambda inputs: ed.fit(inputs.screen, models=[CUSTOM_MODEL]), ""),
    Feature("exclude and refit, twice", "fit", exclude_and_refit, ""),
    *(
        make_fit_feature(f"model {name}", "model ll5", models=name)
        for name in sorted(MODELS, key=lambda name: name != "ll5")
    ),
    *(make_fit_feature(f"criterion {name}", criterion=name) for name in ("aic", "aicc", "r2", "pooled")),
    *(make_fit_feature(f"loss {name}", loss=name) for name in ("huber", "student")),
    make_fit_feature("pinned baseline", fixed={"baseline": 100}),
    make_fit_feature("relative weights", weighting="relative"),
    make_fit_feature("effort 2", effort=2),
    make_fit_feature("interval profile", max_curves=100_000, interval="profile"),
    make_fit_feature("interval bootstrap", max_curves=5_000, interval="bootstrap"),
    make_fit_feature("method paper", max_curves=5_000, method="paper"),
    make_derived_feature("predict", "--predict 0.1,1,10", lambda accessor: accessor.predict([0.1, 1, 10])),
    make_derived_feature("ec", "--ec 90", lambda accessor: accessor.ec(90)),
    make_derived_feature("ec with limits", "--ec 90 --limits", lambda accessor: accessor.ec(90, limits=True)),
    make_derived_feature("band", "", lambda accessor: accessor.band(DOSES), 100_000)._replace(command=""),
    Feature("lack of fit", "fit", lambda inputs: inputs.replicated.eadrm.lack_of_fit(), ""),
    make_derived_feature("ic", "--ic 50", lambda accessor: accessor.ic(50)),
    make_derived_feature("auc", "--auc-range 0.1,10", lambda accessor: accessor.auc(0.1, 10)),
    make_derived_feature("standard errors", "--standard-errors", lambda accessor: accessor.standard_errors()),
    make_derived_feature("curve class", "--curve-class", lambda accessor: accessor.curve_class()),
    make_derived_feature("benchmark dose", "--bmd", lambda accessor: accessor.benchmark_dose(), 100_000),
    Feature("read csv (pandas)", "read csv (pandas)", lambda _: pd.read_csv("long.csv"), ""),
    Feature("import", "read csv (pandas)", lambda _: ed.read_table("long.csv"), "import long.csv in.zarr --overwrite"),
    Feature(
        "import and normalise",
        "read csv (pandas)",
        lambda _: ed.read_table("plates.csv", negative="DMSO", positive="blank"),
        "import plates.csv in.zarr --overwrite --negative DMSO --positive blank",
    ),
    make_export_feature("parquet", "export parquet"),
    make_export_feature("csv", "export parquet"),
    make_export_feature("xlsx", "export parquet", 20_000),
    Feature("status", "fit", lambda _: get_fit_status("fitted.zarr"), "status fitted.zarr"),
    make_accessor_feature("call hits again", lambda accessor: accessor.call_hits(fdr=0.01), ""),
    make_accessor_feature("top hits", lambda accessor: accessor.top_hits(), ""),
    make_accessor_feature(
        "compare groups",
        lambda accessor: accessor.compare_groups("tissue", "compound"),
        "compare fitted.zarr --by tissue --per compound",
    ),
    make_accessor_feature(
        "potency ratios",
        lambda accessor: accessor.potency_ratio("line", 0, "compound"),
        "compare fitted.zarr --by line --reference 0 --per compound",
    ),
    make_accessor_feature("summary", lambda accessor: accessor.summary(), ""),
    make_accessor_feature(
        "plot one curve",
        lambda accessor: accessor.select(curve=0).eadrm.save_plot("a.png"),
        "plot fitted.zarr -o a.png --select curve=0",
    ),
    make_accessor_feature(
        "plot the screen",
        lambda accessor: accessor.save_plot("a.png", "screen"),
        "plot fitted.zarr -o a.png --kind screen",
    ),
    make_accessor_feature("report", lambda accessor: accessor.report("a.html"), "report fitted.zarr -o a.html"),
]


def prepare_inputs(curve_count: int) -> FeatureInputs:
    """Simulate percent responses with a zero dose, heavy-tailed noise and gaps, and write them as stores and tables."""
    rng = np.random.default_rng(curve_count)
    shape = (curve_count, 1)
    change = rng.choice([-90, -50, 0, 0, 60], shape)
    ratio = DOSES / 10 ** rng.uniform(-2, 1.5, shape)
    response = 100 + change * (1 - 1 / (1 + ratio ** rng.lognormal(0, 0.5, shape))) + 4 * rng.standard_t(6, ratio.shape)
    response[rng.random(ratio.shape) < 0.02] = np.nan
    curve = np.arange(curve_count)
    dims = ("curve", "dose")
    unlabelled = xr.Dataset({"response": (dims, response)}, {"curve": curve, "dose": DOSES})
    labels = {
        "compound": curve // LINES_PER_COMPOUND,
        "line": curve % LINES_PER_COMPOUND,
        "tissue": curve % 2,
        "run": curve % 100,
    }
    screen = unlabelled.assign_coords({name: ("curve", values) for name, values in labels.items()})
    affected = rng.binomial(TRIALS_PER_COUNT, np.clip(np.nan_to_num(response) / 200, 0.02, 0.98))
    counts = unlabelled.assign(response=(dims, affected / TRIALS_PER_COUNT), trials=TRIALS_PER_COUNT)
    replicated = ed.fit(xr.concat([unlabelled, unlabelled + rng.normal(0, 4, response.shape)], "replicate"))
    create_store(screen, "fitted.zarr", overwrite=True)
    ed.fit_store("fitted.zarr", progress=False)

    long_table = unlabelled.response.to_dataframe().reset_index().dropna().round({"response": 3})
    wells = long_table.assign(plate=np.arange(len(long_table)) // SAMPLE_WELLS_PER_PLATE, type="sample")
    plates = np.unique(wells.plate).repeat(WELLS_PER_CONTROL)
    controls = [
        pd.DataFrame({"plate": plates, "type": kind, "response": rng.normal(level, 3, len(plates)).round(3)})
        for kind, level in (("DMSO", 100), ("blank", 0))
    ]
    for table, path in (
        (long_table, "long.csv"),
        (pd.concat([wells.astype({"curve": "Int64"}), *controls]), "plates.csv"),
    ):
        pyarrow.csv.write_csv(pa.Table.from_pandas(table, preserve_index=False), path)
    return FeatureInputs(screen, ed.fit(screen), counts, replicated)


def measure_seconds(action: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    """Return the wall seconds of `action(*arguments, **options)`."""
    start = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - start


def measure_feature(feature: Feature, inputs: FeatureInputs, with_commands: bool) -> tuple[float, float]:
    """Return the wall seconds of `feature` in Python and as a command, which is NaN if it is not timed."""
    python_seconds = measure_seconds(feature.run_in_python, inputs)
    if python_seconds < MIN_UNREPEATED_SECONDS:
        python_seconds = min(measure_seconds(feature.run_in_python, inputs) for _ in range(3))
    if not (with_commands and feature.command):
        return python_seconds, np.nan
    if "refit.zarr" in feature.command:
        create_store(getattr(inputs, feature.screen), "refit.zarr", overwrite=True)
    return python_seconds, measure_seconds(
        subprocess.run, [EADRM_PATH, *shlex.split(feature.command)], check=True, capture_output=True
    )


def measure_cost_ratio(feature: Feature, baseline: Feature, inputs: FeatureInputs) -> float:
    """Return the time of `feature` over that of `baseline`. They alternate, since a shared machine's speed drifts."""
    rounds = [[measure_seconds(timed.run_in_python, inputs) for timed in (feature, baseline)]]
    if sum(rounds[0]) < MIN_UNREPEATED_ROUND_SECONDS:
        rounds.append([measure_seconds(timed.run_in_python, inputs) for timed in (feature, baseline)])
    return np.divide(*np.min(rounds, axis=0))


@click.command()
@click.option("--sizes", default="1000,1000000", help="Numbers of curves, from 100. Slow features get fewer.")
@click.option("--only", default="", help="A regular expression for the features' names. Their baselines run too.")
@click.option("--commands/--no-commands", "with_commands", default=True, help="Whether to time the command line too.")
def main(sizes: str, only: str, with_commands: bool) -> None:
    """Time the selected features at each size, and print the table."""
    matches = [feature for feature in FEATURES if re.search(only, feature.name)]
    selected_names = {name for feature in matches for name in (feature.name, feature.baseline)}
    features = [feature for feature in FEATURES if feature.name in selected_names]
    features_by_name = {feature.name: feature for feature in features}
    counts = [int(size) for size in sizes.split(",")]
    ratio_curve_count = max((count for count in counts if count <= MAX_RATIO_CURVES), default=MAX_RATIO_CURVES)
    ratios = {}
    timings: dict[tuple[str, int], tuple[float, float]] = {}
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        warm_up_inputs = prepare_inputs(100)
        for feature in features:
            feature.run_in_python(warm_up_inputs)
        for curve_count in sorted(
            {min(count, feature.max_curves) for count in (*counts, ratio_curve_count) for feature in features}
        ):
            inputs = prepare_inputs(curve_count)
            for feature in features:
                if curve_count in {min(count, feature.max_curves) for count in counts}:
                    timings[feature.name, curve_count] = times = measure_feature(feature, inputs, with_commands)
                    click.echo(f"{feature.name}, {curve_count:,} curves: {np.round(times, 3)}", err=True)
                if feature.name != feature.baseline and curve_count == min(ratio_curve_count, feature.max_curves):
                    ratio = measure_cost_ratio(feature, features_by_name[feature.baseline], inputs)
                    ratios[feature.name] = f"{ratio:.3g} × {feature.baseline}"

    rows = []
    for feature in features:
        feature_counts = [min(count, feature.max_curves) for count in counts]
        cells = [
            " / ".join(f"{value:.3g}" for value in timings[feature.name, size] if not np.isnan(value))
            for size in feature_counts
        ]
        cells[-1] += f" ({feature_counts[-1]:,} curves)" * (feature_counts[-1] != counts[-1])
        rows.append([feature.name, *cells, ratios.get(feature.name, "")])
    headers = ["Seconds: Python / command", *(f"{count:,}" for count in counts), "Against its baseline"]
    click.echo(tabulate(rows, headers, tablefmt="github", disable_numparse=True))


if __name__ == "__main__":
    main()
