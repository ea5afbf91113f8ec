"""The adapter for older store formats. No other module knows how they differ from the current one.

Nothing here writes to a store: each function converts what was read. Metadata and records are converted on opening.
Stored values are converted only where they are used, so that an old fit opens with exactly the values that it stored.
The functions for Datasets also serve those that plain xarray opened, and return current ones unchanged.
"""

import hashlib
import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from eadrm_dist.core.points import Points
from eadrm_dist.core.response_scale import CONTROL_ATTRIBUTE, FULL_RESPONSE_ATTRIBUTE
from eadrm_dist.core.schema import COMPLETE_ATTRIBUTE, RESULT_ATTRIBUTE, get_fit_settings
from eadrm_dist.core.variables import EVIDENCE_PREFIX, PRIOR_VARIABLE, RESULT_VARIABLES, Evidence, Flag
from eadrm_dist.inference.effect_model import Calibration, EffectModel, make_decoys
from eadrm_dist.inference.noise import VariancePrior, VarianceTransform
from eadrm_dist.inference.prior import Prior, ResponseLevels, serialise_priors
from eadrm_dist.inference.prior_estimation import TYPICAL_NOISE_FRACTION
from eadrm_dist.kernels.posterior.density import COMPONENT_COUNT
from eadrm_dist.pipeline.blocks import BlockGrid, BlockInput
from eadrm_dist.store.fingerprints import compute_fingerprint

FORMAT_1_COMPLETE_ATTRIBUTE = "eadrm_background"
# In format 1, `RESULT_ATTRIBUTE` is 1. A user's variable can inherit that value, so only these names count.
FORMAT_1_RESULT_PATTERN = re.compile(
    "status|model|potency_model|active|ec50(_relation|_low|_high)?|effect|auc|baseline|plateau|peak_(dose|height)|"
    "[pq]_value|noise|flags|top|bottom|slope|location|asymmetry|scale|rate|hormesis(_rate)?|loss_(ratio|slope|scale)|"
    "rss|r2|bic|n_points|n_outliers|candidate(_score)?|best_r2|generation|evidence|statistic"
)
FORMAT_1_PLATE_VARIABLES = frozenset({"control_plate", "control_is_positive", "plate_negative", "plate_positive"})
FULL_PERCENT = 100.0
QUOTED_LABEL_PATTERN = re.compile(r'(?:^|(?<=, ))"(?:[^"\\]|\\["\\])*"(?=, )|(?<=, )"(?:[^"\\]|\\["\\])*"$')
# Format 2 has the evidence as one array along `statistic`. These are its labels, where the fields' names differ.
FORMAT_2_STATISTICS = frozendict(
    min_dose="least_dose",
    max_dose="greatest_dose",
    fit_dof="fit_degrees",
    fit_start_response="fit_start",
    fit_is_baseline_known="fit_baseline_known",
    fit_ec50_low="fit_low",
    fit_ec50_high="fit_high",
    prior_digest="prior",
    start_response="start",
    signal_to_noise="signal",
    effect_fraction="share",
    is_baseline_known="baseline_known",
    flags="cautions",
)
# Its prior is a table with a row of these terms for each group.
FORMAT_2_PRIOR_DIMS = ("prior_group", "prior_term")
FORMAT_2_LEVEL_TERMS = (
    "curves",
    "responders",
    "control",
    "full_response",
    "usual_baseline",
    "baseline_spread",
    "usual_height",
    "proportional",
    "ratios",
    "dispersion",
)
FORMAT_2_COMPONENT_TERMS = (
    "weight",
    "own_frame",
    "baseline",
    "height",
    "baseline_variance",
    "height_variance",
    "covariance",
    "midpoint",
    "hill",
    "asymmetry",
    "midpoint_variance",
    "hill_variance",
    "asymmetry_variance",
)
FORMAT_2_PRIOR_TERMS = (
    *FORMAT_2_LEVEL_TERMS,
    *(f"noise_{name}" for name in ("quietest", "knee", "clipped_low", "clipped_high")),
    *(f"noise_{name}_{index}" for index in range(3) for name in ("variance", "degrees")),
    *(f"{name}_{index}" for index in range(COMPONENT_COUNT) for name in FORMAT_2_COMPONENT_TERMS),
)


def upgrade_group_attributes(attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the attributes of a fit's group, with the current attribute for a complete fit."""
    upgraded = dict(attributes)
    if upgraded.pop(FORMAT_1_COMPLETE_ATTRIBUTE, None) is not None:
        upgraded[COMPLETE_ATTRIBUTE] = 1
    return upgraded


def upgrade_array_attributes(name: Hashable, attributes: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return the attributes of the array `name`, in which a result is marked by its own name."""
    is_format_1_result = str(attributes.get(RESULT_ATTRIBUTE)) == "1" and FORMAT_1_RESULT_PATTERN.fullmatch(str(name))
    return {**attributes, RESULT_ATTRIBUTE: name} if is_format_1_result else dict(attributes)


def upgrade_manifest(record: Mapping[str, Any], marked_results: Callable[[], Iterable[str]]) -> dict[str, Any]:
    """Return a manifest record with all current fields. `marked_results` lists the arrays marked as results."""
    added_in_format_2: dict[str, Any] = {"group": [], "doses": None, "exclusions": []}
    added_in_format_3 = {"implied_settings": [], "prior_digest": "", "has_external_prior": False}
    upgraded = added_in_format_2 | added_in_format_3 | dict(record)
    return upgraded if "results" in record else upgraded | {"results": sorted(marked_results())}


def upgrade_metadata(dataset: xr.Dataset) -> xr.Dataset:
    """Return a screen or a fit with current attributes, and with the variables that older imports left implicit."""
    if not _may_have_format_1(dataset):
        return dataset
    upgraded = dataset.copy()
    upgraded.attrs = upgrade_group_attributes(dataset.attrs)
    for name, variable in upgraded.variables.items():
        variable.attrs = upgrade_array_attributes(name, variable.attrs)
    if "control_raw" not in upgraded.variables:
        return upgraded

    # Format 1 has no weights of control wells, and records neither their average nor the response at the full effect.
    variables = upgraded.variables
    attributes = variables["response"].attrs if "response" in variables else {}
    if CONTROL_ATTRIBUTE in attributes:
        attributes.setdefault(FULL_RESPONSE_ATTRIBUTE, 0.0 if attributes[CONTROL_ATTRIBUTE] else FULL_PERCENT)
    # With `qc`, the curves may also have been scaled, which format 1 does not record. They cannot be renormalised.
    has_plates = variables.keys() >= FORMAT_1_PLATE_VARIABLES and "qc" not in variables
    if has_plates and "average" not in variables["plate_negative"].attrs:
        variables["plate_negative"].attrs["average"] = "mean" if _has_mean_control_levels(upgraded) else "median"
    if "control_weight" not in variables:
        controls = variables["control_raw"]
        attributes = {"long_name": "zero where the control well does not count"}
        upgraded.coords["control_weight"] = xr.Variable(controls.dims, np.ones(controls.shape), attributes)
    return upgraded


def _may_have_format_1(dataset: xr.Dataset) -> bool:
    variables = dataset.variables
    return (
        FORMAT_1_COMPLETE_ATTRIBUTE in dataset.attrs
        or any(str(variable.attrs.get(RESULT_ATTRIBUTE)) == "1" for variable in variables.values())
        or ("control_raw" in variables and "control_weight" not in variables)
        or ("plate_negative" in variables and "average" not in variables["plate_negative"].attrs)
        or (
            "control_raw" in variables
            and "response" in variables
            and FULL_RESPONSE_ATTRIBUTE not in variables["response"].attrs
        )
    )


def _has_mean_control_levels(screen: xr.Dataset) -> bool:
    """Return whether each plate's stored control levels are the means of its control wells."""
    readings = screen["control_raw"].to_numpy()
    plate_indices = screen["control_plate"].to_numpy()
    is_positive = screen["control_is_positive"].to_numpy()
    for name, has_role in (("plate_negative", ~is_positive), ("plate_positive", is_positive)):
        levels = np.ravel(screen[name])
        sums = np.bincount(plate_indices[has_role], readings[has_role], len(levels))
        counts = np.bincount(plate_indices[has_role], minlength=len(levels))
        if len(counts) != len(levels) or not np.isclose(sums, levels * counts, rtol=1e-12)[counts > 0].all():
            return False
    return True


def upgrade_results(fitted: xr.Dataset) -> xr.Dataset:
    """Return a fit whose internal results, which the hit call and the derived values read, have the current layout."""
    if "statistic" in fitted.dims and "evidence" in fitted.variables:
        statistics = {
            str(name): fitted["evidence"].sel(statistic=name, drop=True) for name in fitted["statistic"].values
        }
        if fitted.attrs.get("eadrm_format_version") == 1:
            statistics = _convert_format_1_statistics(fitted, statistics)
        zeros = xr.zeros_like(statistics["ec50"]).variable
        evidence = {}
        for field in Evidence._fields:
            name = EVIDENCE_PREFIX + field
            evidence[name] = (
                zeros + xr.DataArray(statistics.get(FORMAT_2_STATISTICS.get(field, field), np.nan)).variable
            )
            evidence[name].attrs = {"long_name": RESULT_VARIABLES[name].long_name, RESULT_ATTRIBUTE: name}
        fitted = fitted.drop_dims("statistic").assign(evidence)
    return _upgrade_format_2_priors(fitted) if FORMAT_2_PRIOR_DIMS[1] in fitted.dims else fitted


def _upgrade_format_2_priors(fitted: xr.Dataset) -> xr.Dataset:
    """Return `fitted` with its table of priors as JSON, and with each curve's digest of the converted prior."""
    group_dim, term_dim = FORMAT_2_PRIOR_DIMS
    table = fitted[PRIOR_VARIABLE].reset_coords(drop=True).sel({term_dim: list(FORMAT_2_PRIOR_TERMS)})
    groups = np.ravel(fitted[group_dim]).tolist()
    values = table.transpose(..., *(dim for dim in FORMAT_2_PRIOR_DIMS if dim in table.dims)).values
    is_binomial = get_fit_settings(fitted).loss == "binomial"
    digests = {}
    texts = []
    for rows in {rows.tobytes(): rows for rows in values.reshape(-1, len(groups), len(FORMAT_2_PRIOR_TERMS))}.values():
        priors = {}
        for group, row in zip(groups, rows, strict=True):
            if not np.isnan(row).all():
                row_bytes = np.where(np.isnan(row), np.nan, row).tobytes()
                priors[str(group)] = prior = _convert_format_2_prior(row_bytes, is_binomial)
                digests[int.from_bytes(hashlib.sha256(row_bytes).digest()[:6])] = prior.digest
        texts.append(serialise_priors(priors).item())

    upgraded = fitted.drop_vars([PRIOR_VARIABLE, *FORMAT_2_PRIOR_DIMS])
    if (name := f"{EVIDENCE_PREFIX}prior_digest") in upgraded:
        convert = np.vectorize(lambda digest: digests.get(digest, digest), [float])
        upgraded[name] = xr.apply_ufunc(
            convert, upgraded[name].variable, dask="parallelized", output_dtypes=[float], keep_attrs=True
        )
    return upgraded.assign_coords({PRIOR_VARIABLE: ("upgraded_fit", np.array(texts, object))})


@lru_cache(maxsize=2_000)
def _convert_format_2_prior(row_bytes: bytes, is_binomial: bool) -> Prior:
    """Return the prior of a row of `FORMAT_2_PRIOR_TERMS`. It has no decoys, so Gaussian noise calibrates its test."""
    row = np.frombuffer(row_bytes)
    terms = dict(zip(FORMAT_2_PRIOR_TERMS, row.tolist(), strict=True))
    *counts_and_scale, baseline, baseline_sd, height, is_proportional, is_ratio, dispersion = row[
        : len(FORMAT_2_LEVEL_TERMS)
    ].tolist()
    curve_count, responder_count, control, full_response = counts_and_scale
    levels = ResponseLevels(
        curve_count,
        responder_count,
        control,
        full_response,
        False,
        baseline,
        baseline_sd,
        height,
        is_proportional == 1,
        is_ratio == 1,
    )
    transform = VarianceTransform(terms["noise_quietest"], terms["noise_knee"], 0.0, is_binomial=is_binomial)
    if is_binomial:
        variances = VariancePrior.from_lognormal(dispersion, 0.5)
    elif np.isnan(terms["noise_variance_0"]):
        variances = VariancePrior.from_lognormal(np.nan_to_num(TYPICAL_NOISE_FRACTION * height, nan=1.0) ** 2)
    else:
        variances = VariancePrior.from_lognormal(terms["noise_variance_0"], np.sqrt(2 / terms["noise_degrees_0"]))
    model = EffectModel(variances)
    design = Points(np.geomspace(1e-3, 10, 8)[None], np.zeros((1, 8)), np.ones((1, 8)))
    decoy_statistics = model.evaluate(make_decoys(design, np.zeros(1), variances)[0])[0].log_bayes_factor
    components = row[-COMPONENT_COUNT * len(FORMAT_2_COMPONENT_TERMS) :].reshape(COMPONENT_COUNT, -1)
    return Prior(levels, transform, model, Calibration.from_decoys(decoy_statistics), np.nan_to_num(components)).round()


def _convert_format_1_statistics(fitted: xr.Dataset, stored: dict[str, xr.DataArray]) -> dict[str, Any]:
    """Return the statistics of format 2, such that derived values and a new hit call follow the rules of format 1."""
    control = get_fit_settings(fitted).control
    baseline = fitted["baseline"]
    flags = fitted["flags"].fillna(0).astype(int)
    is_saturated = (flags & Flag.SHIFTED_AT_LOWEST_DOSE > 0) & (fitted["ec50_relation"] == "<")
    falls_towards_zero = abs(baseline) > abs(baseline + stored["fit_effect"])
    estimated_full_effect = abs(baseline).where(falls_towards_zero, FULL_PERCENT)
    return stored | {
        "control": np.nan if control is None else control,
        "full_effect": estimated_full_effect if control is None else abs(control) or FULL_PERCENT,
        "fit_baseline_known": stored["baseline_known"],
        "effect": stored["fit_effect"],
        "signal": (abs(stored["fit_effect"]) / fitted["noise"]).where(~is_saturated, np.inf),
        "baseline_known": stored["baseline_known"].where(~is_saturated, 1.0),
        "ec50": stored["ec50"].where(~is_saturated, 0.0),
        "cautions": flags & ~Flag.EC50_BELOW_DOSES.value,
    }


def _format_block_name_in_format_1(blocks: BlockGrid, block: int) -> str:
    return str(block)


def _compute_fingerprint_in_format_1(inputs: BlockInput) -> str:
    digest = hashlib.sha256()
    for values in inputs.points:
        digest.update(values.data)
    return digest.hexdigest()


def _compute_fingerprint_in_format_2(inputs: BlockInput) -> str:
    """Format 2 does not quote the label values in a group's name."""
    names = [QUOTED_LABEL_PATTERN.sub(lambda match: json.loads(match[0]), name) for name in inputs.group_names]
    return compute_fingerprint(inputs._replace(group_names=names))


# By format version, the functions that replace `format_block_name` and `compute_fingerprint`.
LEGACY_BLOCK_NAME_FUNCTIONS = frozendict({1: _format_block_name_in_format_1})
LEGACY_FINGERPRINT_FUNCTIONS = frozendict({1: _compute_fingerprint_in_format_1, 2: _compute_fingerprint_in_format_2})
