"""Published results, on responses that are generated to have the published optimum."""

import numpy as np
import pytest

import eadrm_dist as ed
from tests.screens import make_responses_with_optimum


def test_drc_on_the_design_of_ryegrass():
    """Inderjit, Streibig and Olofsdotter (2002), as drc 3.0.1 fits it with LL.4."""
    dose = np.repeat([0, 0.94, 1.88, 3.75, 7.5, 15, 30], [6, 3, 3, 3, 3, 3, 3])
    published = {"slope": 2.9822321, "bottom": 0.4814106, "top": 7.7929607, "location": 3.0579573}
    response = make_responses_with_optimum(
        lambda b, c, d, e: c + (d - c) / (1 + (dose / e) ** b), [*published.values()], 5.40021463
    )
    fitted = ed.fit_curve(dose, response, models=["ll4"])
    assert {name: fitted[name].item() for name in published} == pytest.approx(published, rel=1e-5)
    assert (fitted.bic.item() - 5 * np.log(24)) / -2 == pytest.approx(-16.1551432, rel=1e-7)
    doses = [fitted.eadrm.ec(percent).item() for percent in (10, 20, 90)]
    assert doses == pytest.approx([1.463712, 1.921096, 6.388624], rel=1e-5)


@pytest.mark.parametrize(
    ("x", "settings", "certified", "errors", "rss"),
    [
        pytest.param(
            [9, 14, 21, 28, 42, 57, 63, 70, 79],
            {"models": ["ll3"]},
            [72.462237576, 2.6180768402, 0.067359200066],
            [1.7340283401, 0.0034465663377],
            8.0565229338,
            id="Rat42",
        ),
        pytest.param(
            range(1, 16),
            {"models": ["ll5"], "fixed": {"bottom": 0}},
            [699.64151270, 5.2771253025, 0.75962938329, 1.2792483859],
            [16.302297817, 0.19566123451],
            8786.4049080,
            id="Rat43",
        ),
    ],
)
def test_nist_certified_values_and_standard_errors(x, settings, certified, errors, rss):
    """NIST's Statistical Reference Datasets, whose x is the log of our dose."""
    x = np.array(x, float)
    response = make_responses_with_optimum(
        lambda b1, b2, b3, b4=1: b1 / (1 + np.exp(b2 - b3 * x)) ** (1 / b4), certified, rss
    )
    fitted = ed.fit_curve(np.exp(x), response, **settings)
    standard_errors = fitted.eadrm.standard_errors()
    assert fitted.rss.item() == pytest.approx(rss, rel=1e-8)
    assert [fitted.top.item(), -fitted.slope.item()] == pytest.approx(certified[::2], rel=1e-4)
    assert [standard_errors.top.item(), standard_errors.slope.item()] == pytest.approx(errors, rel=1e-3)
