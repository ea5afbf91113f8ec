"""Asymptotic variances of fitted quantities, from the inverse of the information matrix JᵀWJ."""

from typing import Any, NamedTuple

import numpy as np

from eadrm_dist.core.points import FloatArray
from eadrm_dist.kernels import algebra
from eadrm_dist.kernels.objective import WEIGHT, get_covariates
from eadrm_dist.models.family import Family, Values
from eadrm_dist.simd.compilation import kernel
from eadrm_dist.simd.lanewise import allocate_workspace, lanewise, load_lanes, store_lanes

# The ridge keeps a singular matrix solvable. A variance that depends on it is reported as undetermined.
RELATIVE_RIDGE = 1e-13
ABSOLUTE_RIDGE = 1e-200


class LinearisedFits(NamedTuple):
    """The points at which fits are linearised. `design` and `pinned` have one column if all curves share them."""

    design: FloatArray  # (dose, field, curve), as in `OptimisationProblem`
    values: FloatArray  # (value, curve): the coefficients, then the shape
    pinned: FloatArray  # (parameter, curve): 1 if the parameter is fixed, else 0


class InformationWorkspace(NamedTuple):
    """The lanes of `compute_unscaled_variances`."""

    design: Any
    values: Any
    pinned: Any
    information_matrix: Any
    gradient: Any
    variances: Any


def compute_jacobian(family: Family, covariates: Values, shape: Values, coefficients: Values) -> list[Any]:
    """Compute the derivatives of the mean response with respect to each coefficient, and then each gene."""
    terms = family.compute_terms(covariates, shape)
    return [*terms[: len(coefficients)], *family.compute_gradient(covariates, shape, terms, coefficients)]


def compute_unscaled_variances(family: Family, fits: LinearisedFits, gradients: FloatArray) -> FloatArray:
    """Compute the delta-method variance, for unit noise variance, of each quantity in `gradients`.

    `gradients` is (quantity, parameter, curve), and the result is (quantity, 2, curve). Its second row is the dot
    product of the gradient with the matrix diagonal: for a single parameter, its precision if the others were known.
    """
    parameter_count = len(family.parameters)
    variances = np.empty((len(gradients), 2, fits.values.shape[1]))
    workspace = allocate_workspace(
        InformationWorkspace,
        np.float64,
        information_matrix=(algebra.get_packed_system_size(parameter_count),),
        gradient=(parameter_count,),
        variances=(2,),
        **{name: array.shape[:-1] for name, array in fits._asdict().items()},
    )
    _fill_variances(family, fits, gradients, workspace, variances)
    return variances


@kernel
def _fill_variances(
    family: Family, fits: LinearisedFits, gradients: FloatArray, workspace: InformationWorkspace, variances: FloatArray
) -> None:
    for first_curve in range(0, variances.shape[2], workspace.values.shape[1]):
        for dose in range(len(fits.design)):
            load_lanes(fits.design[dose], first_curve, workspace.design[dose])
        load_lanes(fits.values, first_curve, workspace.values)
        load_lanes(fits.pinned, first_curve, workspace.pinned)
        _compute_information_matrix(family, workspace)
        for index in range(len(gradients)):
            # Gradients overwrite each other in the workspace, so even one that all curves share is reloaded.
            load_lanes(gradients[index], first_curve * (gradients.shape[2] > 1), workspace.gradient)
            _compute_variance(family, workspace)
            store_lanes(workspace.variances, first_curve, variances[index])


@lanewise
def _compute_information_matrix(family: Family, workspace: Any) -> None:
    coefficient_count = len(family.coefficients)
    placeholder = workspace.values[0]
    shape_length = len(family.compute_shape([placeholder] * len(family.genes), placeholder))
    values = workspace.values[: coefficient_count + shape_length]
    coefficients = values[:coefficient_count]
    shape = values[coefficient_count:]

    def compute_summands(dose: Any) -> list[Any]:
        row = workspace.design[dose]
        jacobian = compute_jacobian(family, get_covariates(family, row), shape, coefficients)
        return algebra.compute_normal_equation_terms(jacobian, 0.0, row[WEIGHT])[: -len(jacobian)]

    workspace.information_matrix = workspace.design.sum_over(compute_summands)


@lanewise
def _compute_variance(family: Family, workspace: Any) -> None:
    parameter_count = len(family.parameters)
    system = workspace.information_matrix[: algebra.get_packed_system_size(parameter_count)]
    matrix, _ = algebra.unpack_system(system, parameter_count)
    gradient = workspace.gradient[:parameter_count]
    matrix = [[*row[:-1], row[-1] * (1 + RELATIVE_RIDGE) + ABSOLUTE_RIDGE] for row in matrix]
    is_fixed = [flag > 0 for flag in workspace.pinned[:parameter_count]]
    variance = algebra.compute_inverse_quadratic_form(matrix, gradient, is_fixed)
    workspace.variances = [variance, algebra.dot(gradient, [row[-1] for row in matrix])]
