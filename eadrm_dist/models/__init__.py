"""The registry of models. A new family needs its own module, and an entry here."""

from eadrm_dist.models import (
    constant,
    exponential,
    fractional,
    gain_loss,
    hormesis,
    logistic,
    normal,
    two_site,
    weibull,
)
from eadrm_dist.models.family import Model
from eadrm_dist.models.formula import build_formula_model
from eadrm_dist.option_types import make_unknown_name_error
from eadrm_dist.settings import CustomModel, Settings

_BUILT_IN_MODELS = (
    constant.CONSTANT,
    exponential.EXP,
    *(logistic.LL3, logistic.LL4, logistic.LL5),
    *(normal.LN3, normal.LN4),
    *(weibull.WEIBULL1, weibull.WEIBULL2),
    *(hormesis.BC4, hormesis.BC5, hormesis.CRS4, hormesis.CRS5),
    fractional.FPL4,
    gain_loss.GAIN_LOSS,
    two_site.TWO_SITE,
)
MODELS = frozendict({model.name: model for model in _BUILT_IN_MODELS})
PARAMETERS = frozendict(
    {parameter.name: parameter for model in _BUILT_IN_MODELS for parameter in model.family.parameters}
)


def get_requested_models(settings: Settings) -> list[Model]:
    """Return the models in `settings.models`: built-in ones in registry order, then custom ones. Order breaks ties."""
    custom_models = [build_formula_model(name) for name in settings.models if isinstance(name, CustomModel)]
    for name in settings.models:
        if name not in MODELS and not isinstance(name, CustomModel):
            raise make_unknown_name_error("model", name, MODELS)
    return [model for name, model in MODELS.items() if name in settings.models] + custom_models
