"""Every setting of a fit, declared once for Python, the command line and the store."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypedDict

from eadrm_dist.errors import SettingsError
from eadrm_dist.option_types import (
    FRACTION,
    POSITIVE_FLOAT,
    ChoiceOption,
    FloatOption,
    IntegerOption,
    NameListOption,
    OptionSet,
    ParameterMappingOption,
    PowerPairOption,
    RangeOption,
    declare_option,
)

DEFAULT_MODELS = ("constant", "exp", "ll3", "ll4", "ll5")


class CustomModel(str):
    """The name of a user-defined model, with a JSON-serialisable `record` of everything but its formula.

    Results store the record. Its digest is the key of the formula in `formulas`, in any process that has defined it.
    """

    formulas: ClassVar[dict[str, object]] = {}
    record: dict[str, Any]

    @classmethod
    def from_record(cls, record: Mapping[str, Any], formula: object = None) -> Self:
        """Create the model from its `record`, and register `formula`, if any, under the record's digest."""
        model = cls(record["name"])
        model.record = dict(record)
        if formula is not None:
            cls.formulas[record["digest"]] = formula
        return model

    @property
    def formula(self) -> object:
        """The model's formula, or None if this process has not defined it."""
        return self.formulas.get(self.record["digest"])

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_record, (self.record, self.formula)  # pickle the formula too, for workers

    def __eq__(self, other: object) -> bool:
        return self.record == other.record if isinstance(other, CustomModel) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


class ModelListOption(NameListOption):
    """A list of model names, custom models, or records of custom models."""

    expected = "one or more models, with different names"

    def parse_value(self, value: Any) -> tuple[str, ...]:
        if isinstance(value, CustomModel):
            return (value,)
        if isinstance(value, str):
            value = value.replace(",", " ").split()  # a model's name is one word, unlike a label's
        else:
            value = [CustomModel.from_record(model) if isinstance(model, Mapping) else model for model in value]
        models = super().parse_value(value)
        if len(set(map(str, models))) < len(models):
            raise ValueError(value)
        return models


@dataclass(frozen=True, kw_only=True)
class Settings(OptionSet):
    """The keyword arguments of `fit`, `fit_curve` and `fit_store`, and the options of `eadrm fit`."""

    models: tuple[str, ...] = declare_option(
        DEFAULT_MODELS, ModelListOption(), "The candidate models.", heading="Models and search"
    )
    method: str = declare_option("memetic", ChoiceOption(("memetic", "paper")), "The search algorithm.")
    criterion: str = declare_option(
        "bic", ChoiceOption(("bic", "aic", "aicc", "r2", "pooled")), "The model selection criterion."
    )
    seed: int = declare_option(0, IntegerOption(0, 2**63 - 1), "The seed of the search.")
    effort: int = declare_option(
        1, IntegerOption(1, 32), "The thoroughness of the memetic search; run time is proportional to it."
    )
    history: int = declare_option(
        0, IntegerOption(0, 10_000), "The number of generations whose best fitness is recorded, as best_r2."
    )

    fixed: Mapping[str, float] = declare_option(
        {}, ParameterMappingOption(FloatOption()), "Parameters to pin.", heading="What is fitted"
    )
    bounds: Mapping[str, tuple[float | None, float | None]] = declare_option(
        {}, ParameterMappingOption(RangeOption()), "Bounds that replace a parameter's default ones."
    )
    weighting: str = declare_option(
        "equal", ChoiceOption(("equal", "relative")), "Use relative where the noise grows with the response."
    )
    loss: str = declare_option(
        "squared",
        ChoiceOption(("squared", "huber", "student", "binomial")),
        "huber and student resist outliers. A screen with trials is binomial.",
    )

    estimate: str = declare_option(
        None,
        ChoiceOption(("average", "best")),
        "What is reported: the average over plausible curves, or the best fit itself, as drc and Prism report it. "
        "Default: average, unless models or the paper's method are named.",
    )
    group: tuple[str, ...] | None = declare_option(
        None,
        NameListOption(),
        "Labels that split the screen into assays, each with a separate prior. Default: assay or readout.",
    )
    control: float | None = declare_option(
        None,
        FloatOption(),
        "The response without effect, to test against. Default: a pinned baseline or plate controls.",
        heading="Calling hits",
    )
    full_response: float | None = declare_option(
        None, FloatOption(), "The response at a complete effect. With control, it makes the scale known."
    )
    response_type: str | None = declare_option(
        None,
        ChoiceOption(("viability", "inhibition", "percent_viability", "percent_inhibition", "activity", "other")),
        "A viability, an inhibition or a percent activity implies the scale. Default: what the response's name says.",
    )
    noise: float | None = declare_option(
        None, POSITIVE_FLOAT, "The SD of one response. Default: estimated from the screen."
    )
    fdr: float = declare_option(0.05, FRACTION, "The false discovery rate of the hit call.", hit_call_only=True)
    min_effect: float = declare_option(
        3.0,
        FloatOption("zero or more", exclusive_minimum=-math.ulp(0)),
        "The minimum effect of a hit, in SDs of a dose's mean.",
        hit_call_only=True,
    )

    min_share: float = declare_option(
        0.2,
        FloatOption("a fraction of zero or more", exclusive_minimum=-math.ulp(0)),
        "Where the scale is known, the minimum effect of a hit, as a fraction of the full effect.",
        hit_call_only=True,
    )
    interval: str | None = declare_option(
        None,
        ChoiceOption(("profile", "bootstrap")),
        "The method for confidence limits of any ECx or IC from the best fit, instead of the estimate's limits.",
        heading="Intervals",
    )
    confidence: float = declare_option(0.95, FRACTION, "The confidence level of the EC50's limits.")
    resamples: int = declare_option(200, IntegerOption(20, 10_000), "Resamples of each curve in the bootstrap.")

    reference_dose: float = declare_option(
        1.0, POSITIVE_FLOAT, "The dose that counts as 1 in crs4, crs5 and fpl4.", heading="Constants of some models"
    )
    alpha: float = declare_option(0.5, POSITIVE_FLOAT, "How steeply hormesis sets in, in crs4 and crs5.")
    powers: tuple[float, float] = declare_option((-1.0, 1.0), PowerPairOption(), "The two powers of fpl4.")

    preset: int = declare_option(
        6,
        IntegerOption(1, 6),
        "The configuration of the paper's Table 1, for the next three.",
        heading="The paper's method (--method paper)",
    )
    first_population: int | None = declare_option(None, IntegerOption(4, 10**6), "The size of the first population.")
    population: int | None = declare_option(None, IntegerOption(1, 10**6), "The size of later populations.")
    tournament_size: int | None = declare_option(
        None, IntegerOption(1, 10**6), "The number of participants in a tournament."
    )
    tournaments: int = declare_option(20, IntegerOption(1, 10**4), "Tournaments in a generation.")
    generations: int = declare_option(500, IntegerOption(0, 10**5), "The maximum number of generations.")
    patience: int = declare_option(50, IntegerOption(1, 10**5), "Stop after this many generations without improvement.")
    start: Mapping[str, float] = declare_option(
        {}, ParameterMappingOption(FloatOption()), "Starting values to replace the paper's."
    )

    def __post_init__(self) -> None:
        if self.estimate is None:
            has_default_models = self.models is None or self.models is DEFAULT_MODELS
            estimate = "average" if has_default_models and self.method != "paper" else "best"
            object.__setattr__(self, "estimate", estimate)
        super().__post_init__()
        if self.control is not None and self.control == self.full_response:
            raise SettingsError(f"control and full_response are both {self.control:g}. Give the two ends of the scale.")
        fixed_by_bounds = {name: low for name, (low, high) in self.bounds.items() if low == high is not None}
        object.__setattr__(self, "fixed", dict(sorted((fixed_by_bounds | dict(self.fixed)).items())))

    def __hash__(self) -> int:
        return hash((self.models, self.method, self.loss, self.interval))  # the dict fields are unhashable

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Parse the output of `to_json`."""
        return cls.from_keywords(json.loads(text))

    def to_json(self) -> str:
        """Serialise the settings as a JSON object."""
        return json.dumps(self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serialisable values, from which `from_keywords` creates equal settings."""
        models = [model.record if isinstance(model, CustomModel) else model for model in self.models]
        return vars(self) | {"models": models}

    def get_refit_differences(self, other: Self) -> dict[str, tuple[Any, Any]]:
        """Return (this value, the value in `other`) for each differing setting that affects more than the hit call."""
        names = (field.name for field in dataclasses.fields(self) if not field.metadata["hit_call_only"])
        pairs = {name: (getattr(self, name), getattr(other, name)) for name in names}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


class SettingKeywords(TypedDict, total=False):
    """The type that each field of `Settings` accepts, for editors and type checkers. A test keeps them consistent."""

    models: str | Sequence[str]
    method: Literal["memetic", "paper"]
    criterion: Literal["bic", "aic", "aicc", "r2", "pooled"]
    seed: int
    effort: int
    history: int
    fixed: Mapping[str, float]
    bounds: Mapping[str, tuple[float | None, float | None]]
    weighting: Literal["equal", "relative"]
    loss: Literal["squared", "huber", "student", "binomial"]
    estimate: Literal["average", "best"] | None
    group: str | Sequence[str] | None
    control: float | None
    full_response: float | None
    response_type: (
        Literal["viability", "inhibition", "percent_viability", "percent_inhibition", "activity", "other"] | None
    )
    noise: float | None
    fdr: float
    min_effect: float
    min_share: float
    interval: Literal["profile", "bootstrap"] | None
    confidence: float
    resamples: int
    reference_dose: float
    alpha: float
    powers: tuple[float, float]
    preset: int
    first_population: int | None
    population: int | None
    tournament_size: int | None
    tournaments: int
    generations: int
    patience: int
    start: Mapping[str, float]
