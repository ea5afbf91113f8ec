"""`scan_associations`: matching samples to their features, and testing every feature against every compound."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
lazy import dask

from eadrm_dist.analysis.censored_regression import compute_q_values
from eadrm_dist.analysis.feature_regression import (
    Covariates,
    FeatureTests,
    NullModels,
    fit_null_models,
    regress_on_features,
)
from eadrm_dist.analysis.measures import load_observations
from eadrm_dist.analysis.options import POTENCY_NAMES
from eadrm_dist.analysis.replicates import Samples, find_varying_labels, infer_stratum_label, parse_label_names
from eadrm_dist.analysis.selection import factorise_curve_label
from eadrm_dist.core.packed_labels import unpack_labels
from eadrm_dist.core.points import IntArray
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.errors import InputError, SettingsError
from eadrm_dist.tables.columns.name_patterns import SUBSTANCE_PATTERNS, matches_any_pattern
lazy from eadrm_dist.analysis.feature_files import read_features

logger = logging.getLogger(__name__)

MAX_FEATURE_CHUNK_BYTES = 2**24
MAX_LISTED_NAMES = 5
RESULT_DESCRIPTIONS = frozendict(
    effect="change in {measure} for each unit of the feature",
    effect_low="lower confidence limit of the effect",
    effect_high="upper confidence limit of the effect",
    p_value="p-value for no association",
    q_value="false discovery rate over all tests",
    sample_count="samples in the test",
)

type FeatureSource = pd.DataFrame | xr.DataArray | str | Path


class FeatureTable(NamedTuple):
    """The features of some samples."""

    values: xr.Variable  # (sample, feature), which may be Dask-backed
    names: np.ndarray
    annotations: pd.DataFrame  # the covariates that came with the features, indexed by the samples' names as text


def scan_associations(
    fitted: xr.Dataset,
    features: FeatureSource,
    *,
    on: str,
    per: str | None = None,
    covariates: str | Sequence[str] = (),
    measure: str = "activity_area",
) -> xr.Dataset:
    """Regress a measure on each feature of the samples, such as each mutation, separately for each compound.

    Replicate curves are combined first. A test uses the samples that have the measure, the feature and the covariates.

    Parameters
    ----------
    features : DataFrame, DataArray or path
        A table with the column `on` and a numeric column for each feature, or an array with the dimension `on` and one
        other. A Dask-backed array is scanned in blocks, on the current cluster if there is one.
    on : str
        The label that identifies a sample, such as the cell line.
    per : str, optional
        The label whose values are tested separately. Default: the curve dimension that `on` does not have, if any.
    covariates : list of str
        Columns or coordinates of `features`, or labels of the screen, to adjust for. Text is categorical.
    measure : str
        `activity_area`, `effect`, `ec50`, `ic50` or `gr50`. Potencies are analysed as log10, with their censoring.

    Returns
    -------
    xarray.Dataset
        Over `per` and `feature`: `effect`, `effect_low`, `effect_high`, `p_value`, `q_value` and `sample_count`. A test
        is NaN if it has fewer than three carriers or non-carriers, or if the covariates determine its feature. The
        attribute `unmatched_samples` lists the screen's samples that are not in `features`.

    Examples
    --------
    >>> features = pd.DataFrame({"cell_line": list("ABCDEFGH"), "BRAF": [0, 1] * 4})
    >>> controls = fitted.eadrm.select(condition="control")
    >>> tests = controls.eadrm.scan_associations(features, on="cell_line", per="compound", covariates=["tissue"])
    >>> tests.p_value.to_series().idxmin()
    ('X', 'BRAF')
    """
    per = per or infer_stratum_label(fitted, on)
    covariate_names = parse_label_names(covariates)
    if len({on, per, "feature", *covariate_names}) < 3 + len(covariate_names):
        raise SettingsError(
            f"on, per and covariates must be different labels, other than 'feature'; got {on=}, {per=}, {covariates=}."
        )
    samples = Samples.from_labels(fitted, filter(None, [per, on]))
    _check_replicates(fitted, samples, on, per)
    table = _parse_features(features, on, covariate_names)
    sample_names = _format_sample_names(samples.label_values[on])
    feature_rows = table.annotations.index.get_indexer(sample_names)
    unmatched_names = _report_unmatched_samples(sample_names, feature_rows, table.annotations.index, on)
    covariate_table = pd.DataFrame(
        {
            name: table.annotations[name].reindex(sample_names)
            if name in table.annotations
            else _get_sample_label(fitted, on, name)
            for name in covariate_names
        },
        index=sample_names,
    )
    sample_order, covariate_values = _encode_covariates(covariate_table.reset_index(drop=True)[feature_rows >= 0])

    runs = load_observations(fitted, measure, limits_mask=samples.has_replicates)
    observations = samples.combine_observations(fitted, runs, with_limits=False)
    shape = len(samples.label_values[per]) if per else 1, len(sample_names)
    cells = samples.codes[per] if per else 0, samples.codes[on]
    value = np.full(shape, np.nan)
    value[cells] = observations.value
    side = np.zeros(shape, int)
    side[cells] = observations.side
    models = fit_null_models(value[:, sample_order], side[:, sample_order], covariate_values)
    tests = _scan_features(table.values, feature_rows[sample_order], models, get_fit_settings(fitted).confidence)

    results = tests._asdict() | {"q_value": compute_q_values(tests.p_value)}
    measure_text = f"log10 {measure}" if measure in POTENCY_NAMES else measure
    dims = [per or "", "feature"]
    associations = xr.Dataset(
        {
            name: (dims, results[name], {"long_name": description.format(measure=measure_text)})
            for name, description in RESULT_DESCRIPTIONS.items()
        },
        {"feature": table.names} | ({per: samples.label_values[per]} if per else {}),
        {"measure": measure, "covariates": covariate_names, "unmatched_samples": unmatched_names},
    )
    return associations if per else associations.squeeze("")


def _check_replicates(fitted: xr.Dataset, samples: Samples, on: str, per: str | None) -> None:
    """Log the labels that the scan averages over. Raise `SettingsError` if one is the compound and `per` is None."""
    names = find_varying_labels(fitted, samples)
    for name in names:
        if not per and matches_any_pattern(SUBSTANCE_PATTERNS, name):
            raise SettingsError(f"The curves of one {on} differ in {name}. Name it with per (--per), or select one.")
    if names:
        logger.warning(
            "Curves that differ in %s are combined as replicates. If they are not, select one value first.",
            ", ".join(names),
        )


def _scan_features(features: xr.Variable, sample_rows: IntArray, models: NullModels, confidence: float) -> FeatureTests:
    """Apply `regress_on_features` to `features`, with one Dask task for each block if they are Dask-backed."""
    if not features.chunks:
        return regress_on_features(features.to_numpy(), sample_rows, models, confidence)
    blocks = features.data.rechunk((-1, "auto"), block_size_limit=MAX_FEATURE_CHUNK_BYTES).to_delayed().ravel()
    shared_models = dask.delayed(models, traverse=False)
    tasks = [dask.delayed(regress_on_features)(block, sample_rows, shared_models, confidence) for block in blocks]
    return FeatureTests(*map(np.hstack, zip(*dask.compute(*tasks), strict=True)))


def _parse_features(features: FeatureSource, on: str, covariate_names: list[str]) -> FeatureTable:
    """Validate `features`, and separate their values from the covariates among them."""
    if isinstance(features, str | Path):
        features = read_features(features, on)
    if isinstance(features, pd.DataFrame):
        table = _parse_feature_frame(features, on, covariate_names)
    elif isinstance(features, xr.DataArray):
        table = _parse_feature_array(features, on, covariate_names)
    else:
        raise InputError(f"Expected features to be a DataFrame, a DataArray or a path, got {type(features).__name__}.")
    if not table.values.size:
        raise InputError(
            "The features have no samples, or no numeric column. Code each one as a number, such as 0 or 1."
        )
    if len(duplicates := table.annotations.index[table.annotations.index.duplicated()].unique()):
        raise InputError(f"The features have several rows for {on} {_format_names(duplicates)}. Keep one of each.")
    return table


def _parse_feature_frame(frame: pd.DataFrame, on: str, covariate_names: list[str]) -> FeatureTable:
    if on not in frame and on in frame.index.names:
        frame = frame.reset_index(on)
    if on not in frame:
        raise InputError(
            f"The features have no column {on!r} to match samples by; they have {_format_names(frame.columns)}. "
            "Give that column the name of the screen's label."
        )
    if len(duplicates := frame.columns[frame.columns.duplicated()]):
        raise InputError(f"The features have several columns named {_format_names(duplicates)}. Rename or remove them.")
    frame = frame[frame[on].notna()]
    annotations = frame[[name for name in covariate_names if name in frame]].set_axis(_format_sample_names(frame[on]))
    candidates = frame.drop(columns=[on, *annotations])
    numeric = candidates.select_dtypes(["number", "bool"])
    if len(text_names := candidates.columns.difference(numeric.columns, sort=False)):
        logger.warning("These columns are not numeric, and so are not tested: %s.", _format_names(text_names))
    values = xr.Variable((on, "feature"), numeric.to_numpy(float, na_value=np.nan))
    return FeatureTable(values, numeric.columns.to_numpy(), annotations)


def _parse_feature_array(array: xr.DataArray, on: str, covariate_names: list[str]) -> FeatureTable:
    if array.ndim != 2 or on not in array.coords or array[on].ndim != 1:
        raise InputError(f"The features must have two dimensions, one with the coordinate {on!r}; got {array.dims}.")
    if array.dtype.kind not in "biuf":
        raise InputError(f"The features must be numbers, such as 0 or 1; got the dtype {array.dtype}.")
    array = array.transpose(*array[on].dims, ...)
    annotations = {name: array[name].to_numpy() for name in covariate_names if name in array[on].coords}
    names = array[array.dims[1]].to_numpy()
    return FeatureTable(array.variable, names, pd.DataFrame(annotations, _format_sample_names(array[on].to_numpy())))


def _format_sample_names(names: np.ndarray | pd.Series) -> pd.Index:
    """Convert `names` to text, so that the identifiers 7, 7.0 and "7" match."""
    return pd.Index(pd.Series(names.tolist()).convert_dtypes().astype(str).str.strip())


def _format_names(names: pd.Index) -> str:
    remainder = f" and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else ""
    return ", ".join(map(repr, names[:MAX_LISTED_NAMES])) + remainder


def _report_unmatched_samples(
    sample_names: pd.Index, feature_rows: IntArray, feature_sample_names: pd.Index, on: str
) -> list[str]:
    """Log the samples that only one side has, and return those of the screen. Raise `InputError` if none match."""
    unmatched_names = sample_names[feature_rows < 0]
    if len(unmatched_names) == len(sample_names):
        raise InputError(
            f"No {on} of the screen ({_format_names(sample_names)}) is among those of the features "
            f"({_format_names(feature_sample_names)}). Use the same identifiers in both."
        )
    if len(unmatched_names):
        message = f"{len(unmatched_names):,} of the screen's {len(sample_names):,} values of {on} have no features"
        logger.warning("%s, and are left out: %s.", message, _format_names(unmatched_names))
    if len(unused_names := feature_sample_names.difference(sample_names, sort=False)):
        logger.info("Rows of the features that match no %s of the screen: %s.", on, _format_names(unused_names))
    return unmatched_names.tolist()


def _get_sample_label(fitted: xr.Dataset, on: str, name: str) -> np.ndarray:
    """Return the value of the label `name` for each value of the label `on`, in sorted order."""
    if name not in unpack_labels(fitted, [name]).variables:
        raise InputError(f"The covariate {name!r} is neither a column of the features nor a label of the screen.")
    sample, sample_names = factorise_curve_label(fitted, on, skip_missing=True)
    code, values = factorise_curve_label(fitted, name, skip_missing=True)
    pairs = pd.DataFrame({"sample": sample, "code": code})[(sample >= 0) & (code >= 0)].drop_duplicates()
    if len(ambiguous := pairs["sample"][pairs["sample"].duplicated()]):
        raise InputError(
            f"A covariate needs one value for each {on}, and {name!r} has several for "
            f"{sample_names[ambiguous.iloc[0]]}. Leave it out, or select one of its values first."
        )
    return pd.Series(values[pairs["code"]], pairs["sample"]).reindex(range(len(sample_names))).to_numpy()


def _encode_covariates(table: pd.DataFrame) -> tuple[IntArray, Covariates]:
    """Return the index labels of the complete rows of `table`, in the order that `Covariates` needs, and those."""
    is_complete = ~(table.isna() | table.isin(["", np.inf, -np.inf])).any(axis=1)
    if not is_complete.any():
        raise InputError(f"No matched sample has a value of every covariate ({', '.join(table)}). Leave some out.")
    if not is_complete.all():
        logger.warning("%s samples lack a covariate, and are left out.", f"{(~is_complete).sum():,}")
    table = table[is_complete].infer_objects()
    numeric = table.select_dtypes(["number", "bool"]).astype(float)
    codes = (pd.factorize(table[name])[0] for name in table if name not in numeric)
    level, *other_codes = sorted(codes, key=np.max, reverse=True) or [np.zeros(len(table), int)]
    standardised = ((numeric - numeric.mean()) / numeric.std()).fillna(0).to_numpy()
    columns = np.hstack([standardised, *(code[:, None] == np.arange(1, code.max() + 1) for code in other_codes)])
    order = np.argsort(level, kind="stable")
    return table.index.to_numpy()[order], Covariates(level[order], columns[order])
