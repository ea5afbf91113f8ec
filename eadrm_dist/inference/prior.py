"""The prior that a screen gives each of its groups, and its form as JSON."""

import base64
import hashlib
import json
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.core.response_scale import MAX_FRACTION_RESPONSE
from eadrm_dist.errors import InputError
from eadrm_dist.inference.effect_model import Calibration, EffectModel
from eadrm_dist.inference.noise import VariancePrior, VarianceTransform
from eadrm_dist.kernels.posterior.density import COMPONENT_COUNT, PriorComponent
from eadrm_dist.settings import Settings

FAR_SPREADS = 4.0  # a level is far from the screen's baseline at this many SDs
# Arrays are stored with this many significant digits, which bounds the length of a prior's JSON.
STORED_DIGITS = 5
MAX_SERIALISED_LENGTH = 2_000  # characters a group; random digits in every number need about 1,850
MIN_FLAT_CURVES = 10  # that give a screen's baseline


class ResponseLevels(NamedTuple):
    """Where a group's responses lie. NaN stands for a value that is not known."""

    curve_count: float = 0.0  # in the sample
    responder_count: float = 0.0
    control: float = np.nan
    full_response: float = np.nan
    is_bidirectional: bool = False  # an effect as large in the other direction is a full one too
    baseline: float = np.nan  # the control level, or else the median of the curves' baselines
    baseline_sd: float = np.nan  # between curves
    height: float = np.nan  # from the baseline to a typical plateau; the unit of the components' levels
    is_proportional: bool = False  # raw signals, whose heights follow each curve's own baseline
    is_ratio: bool = False  # each response was divided by its curve's control, and the noise grows with it

    @property
    def has_common_baseline(self) -> bool:
        """Whether other curves show where a curve begins."""
        return not self.is_proportional and self.curve_count >= MIN_FLAT_CURVES

    @property
    def full_change(self) -> float:
        """From the control level to the full response. NaN unless the scale is known."""
        return self.full_response - self.control

    @property
    def full_effect(self) -> float:
        """The size of the full effect: if unknown, a fall to zero from a baseline clear of it, or else 1 or 100."""
        if not np.isnan(self.full_change):
            return abs(self.full_change)
        if abs(self.baseline) > max(FAR_SPREADS * self.baseline_sd, abs(self.height) / 2):
            return abs(self.baseline)
        return 1.0 if abs(self.height) <= MAX_FRACTION_RESPONSE else 100.0


@dataclass(frozen=True, eq=False)
class Prior:
    """All that the test and the estimate of a curve take from its screen."""

    levels: ResponseLevels = field(default_factory=ResponseLevels)
    transform: VarianceTransform = field(default_factory=VarianceTransform)
    model: EffectModel = field(default_factory=lambda: EffectModel(VariancePrior.from_lognormal(1.0)))
    calibration: Calibration = field(default_factory=Calibration)
    components: FloatArray = field(default_factory=lambda: np.zeros((COMPONENT_COUNT, len(PriorComponent._fields))))
    # The distribution of the SD between runs, over `run_variation.SD_NODES`. It is empty if the sample has no runs.
    run_sd_weights: FloatArray = field(default_factory=lambda: np.zeros(0))

    def to_dict(self) -> dict[str, Any]:
        """Return plain data for JSON, in which numbers that are not finite are strings."""
        model = self.model
        parts = {
            "levels": self.levels._asdict(),
            "transform": self.transform._asdict(),
            "variances": {"log_centre": model.variances.log_centre, "weights": model.variances.weights},
            "model": {name: getattr(model, name) for name in ("null_fraction", "outlier_rate", "class_weights")},
            "calibration": self.calibration._asdict(),
            "components": PriorComponent(*self.components.T)._asdict(),
        }
        if len(self.run_sd_weights):
            parts["runs"] = {"run_sd_weights": self.run_sd_weights}
        return {name: {key: _encode_value(value) for key, value in part.items()} for name, part in parts.items()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Mapping[str, Any]]) -> Self:
        """Return the prior that `to_dict` describes."""
        parts = {name: {key: _decode_value(value) for key, value in part.items()} for name, part in data.items()}
        return cls(
            ResponseLevels(**parts["levels"]),
            VarianceTransform(**parts["transform"]),
            EffectModel(VariancePrior(**parts["variances"]), **parts["model"]),
            Calibration(**parts["calibration"]),
            np.stack(PriorComponent(**parts["components"]), axis=1),
            **parts.get("runs", {}),
        )

    def round(self) -> Self:
        """Return this prior as it is after being stored, so that a stored fit gives the results of one in memory."""
        return self.from_dict(self.to_dict())

    @cached_property
    def digest(self) -> int:
        """Identifies this prior. Each curve keeps the digest of its own, which a float holds exactly."""
        return int.from_bytes(hashlib.sha256(json.dumps(self.to_dict()).encode()).digest()[:6])

    def compute_noise_sd(self, response: FloatArray) -> FloatArray:
        """Return the SD of a typical curve at unit weight, at each mean `response`."""
        factor = self.transform.compute_sd_factor(response, np.ones(np.shape(response)))
        return np.sqrt(self.model.variances.typical_variance) * factor

    def describe(self) -> str:
        """Describe what was assumed and learnt, in one or two sentences."""
        levels, transform = self.levels, self.transform
        scale = "Scale: not known." if transform.is_binomial else "Scale: not known, so there are no IC50s."
        if not np.isnan(levels.full_change):
            full = f"{levels.full_response:g}"
            if levels.is_bidirectional:
                full = f"{levels.control:g} ± {levels.full_effect:g}"
            scale = f"Scale: {levels.control:g} without treatment, {full} at the full effect."
        if levels.curve_count <= 1:
            return scale
        baselines = f"baselines lie at {levels.baseline:.3g} ± {levels.baseline_sd:.2g}"
        noise = f"the noise is {self.compute_noise_sd(np.array(levels.baseline)):.2g}"
        if transform.is_binomial:
            noise = f"counts have {max(self.model.variances.typical_variance, 1):.2g} times the binomial variance"
        elif transform.exponent or not transform.is_homoscedastic:
            noise += " there, and changes with the level"
        baselines = "each has a baseline of its own" if levels.is_proportional else baselines
        return f"{scale} Learnt from {levels.curve_count:,.0f} curves: {baselines}; {noise}."

    def apply_scale(self, settings: Settings) -> Settings:
        """Return `settings` with the group's control level and full response, where they are known."""
        scale = {name: getattr(self.levels, name) for name in ("control", "full_response")}
        known_scale = {name: level for name, level in scale.items() if not np.isnan(level)}
        return replace(settings, **known_scale) if known_scale else settings


type Priors = Mapping[str, Prior]


def _encode_value(value: Any) -> Any:
    if isinstance(value, bool | np.bool):
        return bool(value)
    if isinstance(value, np.ndarray) and value.ndim:
        return np.reshape([float(f"{item:.{STORED_DIGITS}g}") for item in value.ravel().tolist()], value.shape).tolist()
    return float(value) if math.isfinite(value) else str(value)


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return np.array(value, float)
    return value if isinstance(value, bool) else float(value)


def get_serialised_dtype(groups: Iterable[str]) -> np.dtype:
    """Return the dtype that holds these groups' priors. A lazy fit must know it before it learns them."""
    width = sum(MAX_SERIALISED_LENGTH + 2 * len(json.dumps(group)) for group in groups)
    return np.dtype(f"U{width or MAX_SERIALISED_LENGTH}")


def serialise_priors(priors: Priors) -> np.ndarray:
    """Return the priors of all groups as compressed JSON, in a scalar text array.

    It is compressed because `Dataset.where` and `xarray.concat` repeat a scalar for each curve.
    """
    data = json.dumps({group: prior.to_dict() for group, prior in priors.items()}, separators=(",", ":"))
    text = base64.b85encode(zlib.compress(data.encode())).decode()
    dtype = get_serialised_dtype(priors)
    width = dtype.itemsize // np.dtype("U1").itemsize
    assert len(text) <= width
    return np.array(text.ljust(width), dtype)  # loading an unpadded scalar would narrow its dtype


def deserialise_priors(text: str) -> Priors:
    """Return the priors that `serialise_priors` turned into `text`."""
    data = json.loads(zlib.decompress(base64.b85decode(text.strip())))
    return {group: Prior.from_dict(prior) for group, prior in data.items()}


def compute_prior_keys(prior: Prior, settings: Settings) -> dict[str, int]:
    """Return a digest of what the search reads of `prior`, and one of what the test and the estimate read."""
    searched = Prior(ResponseLevels(control=prior.levels.control, full_response=prior.levels.full_response))
    if settings.criterion == "pooled":
        searched = replace(searched, transform=prior.transform, model=EffectModel(prior.model.variances))
    return {"search": searched.digest, "test": prior.digest}


def match_priors(groups: Sequence[str], provided: Priors, settings: Settings) -> Priors:
    """Return another fit's priors for these `groups`. The prior of a fit without groups serves them all."""
    if list(provided) == [""] or (list(groups) == [""] and len(provided) == 1):
        provided = dict.fromkeys(groups, next(iter(provided.values())))
    if missing := [group for group in groups if group not in provided]:
        problem = f"none for {missing[0]!r}" if missing[0] else "this screen has no label that says which is its own"
        raise InputError(
            f"The prior was learnt for the groups {', '.join(provided)}, and {problem}. Name the label with group "
            "(--group), select the curves of one group from the fit that gives the prior, or leave the prior out."
        )
    for group in groups:
        for name in ("control", "full_response"):
            stated, learnt = getattr(settings, name), getattr(provided[group].levels, name)
            if stated is not None and stated != learnt:
                raise InputError(
                    f"This screen's {name} is {stated:g}, and the prior's is "
                    f"{'unknown' if np.isnan(learnt) else learnt}. Put both screens on one scale, or omit the prior."
                )
    return {group: provided[group] for group in groups}
