"""Reading the priors from a fitted Dataset of any format."""

import numpy as np
import xarray as xr

from eadrm_dist.core.variables import EVIDENCE_PREFIX, PRIOR_VARIABLE
from eadrm_dist.errors import InputError
from eadrm_dist.inference.prior import Priors, deserialise_priors
from eadrm_dist.store.legacy_formats import upgrade_results


def parse_prior_variable(values: np.ndarray) -> list[Priors]:
    """Return the priors of each distinct fit in the `values` of the result `prior`.

    The text is repeated along `candidate`, and `xarray.concat` repeats it for each curve.
    """
    texts = np.ravel(values)
    starts_run = np.r_[True, texts[1:] != texts[:-1]][: len(texts)]
    return [deserialise_priors(text) for text in dict.fromkeys(texts[starts_run].tolist()) if isinstance(text, str)]


def get_prior_variable(fitted: xr.Dataset) -> xr.Variable:
    """Return the result `prior`, or raise an InputError if `fitted` lacks it."""
    if PRIOR_VARIABLE not in fitted.variables:
        raise InputError(
            f"This needs the screen's prior, which is the coordinate `{PRIOR_VARIABLE}`, and the Dataset lacks it. "
            "Keep it when you select; a fit by eadrm_dist 0.1 has none, and must be run again."
        )
    return upgrade_results(fitted).variables[PRIOR_VARIABLE]


def get_priors(fitted: xr.Dataset) -> Priors:
    """Return the prior of each group of `fitted`. Raise an InputError if it joins fits with different priors."""
    fits = parse_prior_variable(get_prior_variable(fitted).values)
    if len(fits) != 1:
        raise InputError("The Dataset given as prior joins fits with different priors. Pass one of those fits.")
    return fits[0]


def get_selected_priors(fitted: xr.Dataset) -> Priors:
    """Return the priors of the groups that still have a curve in `fitted`, or of all groups if none has."""
    fitted = upgrade_results(fitted)
    priors = get_priors(fitted)
    if len(priors) < 2 or (digest_name := f"{EVIDENCE_PREFIX}prior_digest") not in fitted:
        return priors
    digests = set(np.unique(fitted[digest_name]).tolist())
    return {group: prior for group, prior in priors.items() if prior.digest in digests} or priors


def get_priors_or_empty(fitted: xr.Dataset) -> Priors:
    """Return the priors of `fitted`, or an empty mapping if it has none or joins fits with different priors."""
    try:
        return get_priors(fitted)
    except InputError:
        return {}
