"""An oracle for each model's mean, which evaluates the manual's equation and uses none of the package's numerics."""

import re

import numpy as np
from scipy.special import ndtr

PYTHON_SPELLINGS = str.maketrans({"−": "-", "·": "*", "^": "**", "Φ": "ndtr", "α": "alpha"})
FUNCTIONS = frozendict(exp=np.exp, where=np.where, log=np.log, ndtr=ndtr)


def compute_expected_mean(model, dose, parameters, settings):
    """Evaluate `model.formula` at `dose`."""
    code = re.sub(r"ln (\w+)", r"log(\1)", model.formula).translate(PYTHON_SPELLINGS)
    x = np.asarray(dose, float)
    with np.errstate(divide="ignore", over="ignore"):
        return eval(code, {**FUNCTIONS, "x": x, **parameters, **compute_symbols(x, parameters, settings)}) + 0 * x


def compute_symbols(x, parameters, settings):
    """Compute the auxiliary symbols of the equations at the dose `x`, as the manual defines them."""
    if "location" not in parameters:
        return {}
    p1, p2 = settings.powers
    r = x / settings.reference_dose
    r0 = parameters["location"] / settings.reference_dose
    l0 = np.log1p(r0)
    k = parameters["slope"] * l0 * (1 + 1 / r0) / (p2 - p1)
    fpl4_symbols = {"L": np.log1p(r), "p1": p1, "p2": p2, "b": -k / l0**p1, "e": k / l0**p2}
    return {"u": (x / parameters["location"]) ** parameters["slope"], "r": r, "alpha": settings.alpha, **fpl4_symbols}
