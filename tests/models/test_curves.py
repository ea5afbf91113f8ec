"""The mathematics of every model, on NumPy arrays."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import ndtr

from eadrm_dist.models import MODELS, PARAMETERS
from eadrm_dist.models.curves import Curves
from eadrm_dist.settings import Settings
from tests.models.formulas import compute_expected_mean
from tests.models.oracle import EXTENT, draw_typical_parameters

SETTINGS = Settings(reference_dose=0.2, alpha=0.8, powers=(-0.5, 2))
DOSE = np.r_[0, np.geomspace(1e-4, 100, 25)][:, None]


def make_typical_curves(model, curve_count=30):
    return Curves(model.family, draw_typical_parameters(model, curve_count, np.random.default_rng(0)), SETTINGS)


def make_extreme_curves(model, curve_count=300):
    """Draw curves from the whole default domain, including its faces and corners."""
    rng = np.random.default_rng(0)
    parameters = {}
    for parameter in model.family.parameters:
        lower, upper = parameter.domain(EXTENT)
        position = rng.uniform(-0.2, 1.2, curve_count).clip(0, 1)
        if parameter in model.family.genes:
            gene = parameter.warp(lower) + position * (parameter.warp(upper) - parameter.warp(lower))
            parameters[parameter.name] = parameter.decode(gene, rng.choice(model.family.directions, curve_count), 1.0)
        else:
            parameters[parameter.name] = rng.uniform(lower, upper, curve_count) * 10 ** (-3 * position)
    return Curves(model.family, parameters, SETTINGS)


def make_curve(model_name, **parameters):
    arrays = {name: np.array([value], float) for name, value in parameters.items()}
    return Curves(MODELS[model_name].family, arrays, SETTINGS)


def test_the_mean_matches_the_documented_formula(model):
    curves = make_typical_curves(model)
    expected = compute_expected_mean(model, DOSE, curves.parameters, SETTINGS)
    assert_allclose(curves.predict_response(DOSE), expected, rtol=1e-11, atol=1e-14)


def test_gradients_match_finite_differences(model):
    family = model.family
    parameters = make_typical_curves(model).parameters
    genes = np.array([gene.encode(parameters[gene.name], 7.0) for gene in family.genes])
    coefficients = [parameters[coefficient.name] for coefficient in family.coefficients]
    covariates = family.compute_covariates(DOSE, 7.0, SETTINGS)
    direction = np.sign(parameters.get("slope", 1))

    def compute_mean(genes):
        terms = family.compute_terms(covariates, family.compute_shape(genes, direction))
        return sum(map(np.multiply, coefficients, terms, strict=False))

    shape = family.compute_shape(genes, direction)
    terms = family.compute_terms(covariates, shape)
    assert (len(covariates), len(terms)) == (family.covariate_count, family.term_count)
    gradient = family.compute_gradient(covariates, shape, terms, coefficients)
    for derivative, step in zip(gradient, 1e-6 * np.eye(len(genes))[..., None], strict=True):
        expected = (compute_mean(genes + step) - compute_mean(genes - step)) / 2e-6
        assert_allclose(derivative, expected, rtol=1e-6, atol=1e-8)


def test_a_zero_dose_gives_the_baseline_exactly(model):
    curves = make_extreme_curves(model)
    assert_array_equal(curves.predict_response(0.0), model.family.compute_levels(curves.parameters)[0])


def test_a_huge_dose_gives_the_plateau(model):
    curves = make_typical_curves(model)
    _, plateau = model.family.compute_levels(curves.parameters)
    has_plateau = np.isfinite(plateau)
    response = curves.predict_response(1e300)
    assert_allclose(response[has_plateau], plateau[has_plateau], atol=1e-4)
    assert (np.abs(response[~has_plateau]) > 100).all()
    assert has_plateau.mean() > 0.7


def test_level_sources_match_the_levels(model):
    parameters = make_typical_curves(model).parameters
    for direction in model.family.directions:
        sources = model.family.get_level_sources(direction)
        for name, level in zip(("baseline", "plateau"), model.family.compute_levels(parameters), strict=True):
            mask = (np.sign(parameters.get("slope", 1)) == direction) & np.isfinite(level)
            assert (level == parameters.get(sources[name], sources[name]))[mask].all()


@np.errstate(over="raise", invalid="raise")
def test_terms_and_gradients_are_finite_on_the_whole_domain(model):
    family = model.family
    curves = make_extreme_curves(model)
    covariates = family.compute_covariates(DOSE[DOSE[:, 0] <= EXTENT.max_dose], 1.0, SETTINGS)
    coefficients = [curves.parameters[coefficient.name] for coefficient in family.coefficients]
    terms = family.compute_terms(covariates, curves.shape_parameters)
    gradient = family.compute_gradient(covariates, curves.shape_parameters, terms, coefficients)
    assert all(np.isfinite(values).all() for values in (*terms, *gradient))


@pytest.mark.parametrize("fraction", [0.05, 0.5, 0.9])
def test_the_effective_dose_matches_root_finding(model, fraction):
    curves = make_typical_curves(model, 12)
    effective_doses = curves.compute_effective_dose(fraction)
    peak_dose, peak_height = curves.find_peak()
    if not model.family.genes:
        assert np.isnan(effective_doses).all()
        return
    grid = np.linspace(-40, 150, 4000)
    for index, dose in enumerate(effective_doses):
        parameters = {name: values[index] for name, values in curves.parameters.items()}
        sources = model.family.get_level_sources(int(np.sign(parameters.get("slope", 1))))
        returns_to_baseline = sources["baseline"] == sources["plateau"]
        start = parameters[sources["baseline"]]
        stop = peak_height[index] if returns_to_baseline else parameters.get(sources["plateau"], sources["plateau"])

        def compute_shortfall(log_dose, parameters=parameters, start=start, stop=stop):
            response = compute_expected_mean(model, np.exp(log_dose), parameters, SETTINGS)
            return fraction - (response - start) / (stop - start)

        brackets = np.flatnonzero((compute_shortfall(grid[:-1]) > 0) & (compute_shortfall(grid[1:]) <= 0))
        roots = [np.exp(brentq(compute_shortfall, *grid[left : left + 2], xtol=1e-13)) for left in brackets] or [np.inf]
        assert dose == pytest.approx(roots[-1], rel=1e-9)
        assert not returns_to_baseline or dose < peak_dose[index]


def test_a_peak_is_found_for_every_overshoot_and_is_an_extremum(model):
    for curves in (make_typical_curves(model), make_extreme_curves(model)):
        dose, height = curves.find_peak()
        grid = np.geomspace(1e-6, 1e6, 3000)[:, None]
        values = curves.predict_response(np.minimum(grid, 10.0) if model.name == "exp" else grid)
        endpoints = values[[0, -1]]
        overshoot = np.maximum(values.max(axis=0) - endpoints.max(axis=0), endpoints.min(axis=0) - values.min(axis=0))
        assert np.isfinite(dose[overshoot > 1e-3 * np.abs(values).max(axis=0)]).all()
        assert np.isnan(dose).all() == model.family.monotone
        left_change, right_change = (curves.predict_response(dose * factor) - height for factor in (0.9999, 1.0001))
        assert not (left_change * right_change < -((1e-13 * height) ** 2)).any()
        assert_array_equal(np.isnan(height), np.isnan(dose))


def test_the_average_response_matches_the_midpoint_rule(model):
    log_dose = np.log(1e-3) + (np.arange(10_000) + 0.5)[:, None] / 10_000 * np.log(1e4)
    for curves, tolerance in ((make_typical_curves(model), 1e-6), (make_extreme_curves(model, 100), 1e-4)):
        values = curves.predict_response(np.exp(log_dose))
        average = curves.compute_average_response(*np.full((2, values.shape[1]), [[1e-3], [10.0]]))
        assert (np.abs(average - values.mean(axis=0)) <= tolerance * np.abs(values).max(axis=0) + 1e-12).all()


def test_derived_values_do_not_depend_on_other_curves(model):
    def compute_derived_values(curves):
        average = curves.compute_average_response(np.array([0.01]), np.array([5.0]))
        return np.array([curves.compute_effective_dose(0.3), *curves.find_peak(), average])

    curves = make_extreme_curves(model, 9)
    expected = compute_derived_values(curves)
    for index in range(9):
        assert_array_equal(compute_derived_values(curves.take_rows([index]))[:, 0], expected[:, index])


def test_a_parameter_name_has_the_same_unit_in_all_models(model):
    for parameter in model.family.parameters:
        registered = PARAMETERS[parameter.name]
        assert (type(parameter), parameter.dose_power) == (type(registered), registered.dose_power)


def test_families_have_distinct_names():
    """The name is the key of a family's compiled kernels."""
    families = [model.family for model in MODELS.values()]
    assert len({family.name for family in families}) == len({type(family) for family in families})


@pytest.mark.parametrize(("precision", "max_z", "tolerance"), [(np.float64, 35, 5e-13), (np.float32, 7, 5e-6)])
def test_the_normal_tails_keep_their_relative_accuracy(precision, max_z, tolerance):
    z = np.linspace(-max_z, max_z, 5001, dtype=precision)
    g, complement, _ = MODELS["ln4"].family.decline(z)
    assert_allclose([g, complement], ndtr([-z.astype(float), z.astype(float)]), rtol=tolerance)


def test_brain_cousens_has_no_plateau_for_a_slope_below_one():
    parameters = {"top": 1, "bottom": 0.2, "hormesis_rate": 0.25, "location": 2}
    curves = [make_curve("bc5", slope=slope, **parameters) for slope in (0.9, 1, 1.1)]
    plateaus = [curve.family.compute_levels(curve.parameters)[1] for curve in curves]
    assert_allclose(np.ravel(plateaus), [np.nan, 0.7, 0.2])
    assert curves[0].compute_effective_dose(0.5) == np.inf


def test_ecx_lies_after_a_peak_and_before_a_trough():
    late_peak = make_curve("crs5", top=1, bottom=0, hormesis=30, location=0.02, slope=1)
    assert late_peak.predict_response(0.02) < 0.6 < late_peak.find_peak()[1]
    assert late_peak.compute_effective_dose(0.4) > late_peak.find_peak()[0]
    trough = make_curve("bc5", top=1, bottom=0, hormesis_rate=-2, location=1, slope=2)
    assert trough.find_peak()[1] < 0
    assert trough.compute_effective_dose(0.5) < trough.find_peak()[0]


def test_the_ec50_of_well_separated_gain_and_loss_is_the_gain_midpoint():
    for top in (5, -5):
        curve = make_curve("gain_loss", top=top, bottom=1, location=0.3, slope=-3, loss_ratio=1e4, loss_slope=3)
        assert_allclose(np.ravel([curve.compute_effective_dose(0.5), *curve.find_peak()]), [0.3, 30, top], rtol=1e-4)
