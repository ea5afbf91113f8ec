"""The SIMD implementations of ufuncs, and the instructions that kernels compile to."""

import platform
import re
from typing import NamedTuple

import numba
import numpy as np
import pytest

import eadrm_dist as ed
from eadrm_dist.kernels import evolution, refinement
from eadrm_dist.simd.lanewise import allocate_workspace, lanewise

FUNCTIONS = (lambda x: np.exp(x), lambda x: np.log(np.abs(x)), lambda x: np.log1p(np.exp(-np.abs(x))), np.cosh)


class UfuncWorkspace(NamedTuple):
    inputs: object
    results: object


@lanewise
def apply_functions(workspace):
    workspace.results = [function(workspace.inputs) for function in FUNCTIONS]


@numba.njit
def run_functions(workspace):
    apply_functions(workspace)


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_vector_functions_agree_with_libm(precision):
    workspace = allocate_workspace(UfuncWorkspace, precision, results=(len(FUNCTIONS),))
    rng = np.random.default_rng(0)
    for scale in np.tile([1e-6, 1, 25], 30):
        workspace.inputs[:] = rng.uniform(-scale, scale, len(workspace.inputs))
        run_functions(workspace)
        expected = [function(workspace.inputs.astype(float)) for function in FUNCTIONS]
        np.testing.assert_allclose(workspace.results, expected, rtol=16 * np.finfo(precision).eps)


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="reads x86 assembly")
@pytest.mark.parametrize("kernel", [evolution._evolve_curves, refinement._refine_groups])
def test_kernels_compile_to_vector_instructions(kernel, monkeypatch):
    monkeypatch.setattr(numba.config, "LOOP_VECTORIZE", 0)  # as for every kernel
    ed.fit(ed.simulate(10), models=["ll4"])
    signature = next(types for types in kernel.signatures if types[0].name == "static[logistic]")
    dispatcher = numba.njit(signature, error_model="numpy")(kernel.py_func)  # cached code cannot be inspected
    assembly = dispatcher.inspect_asm(signature)
    operand_kinds = re.findall(r"\bv?(?:mul|div|add|sub|fn?m(?:add|sub)\d*)([ps])[sd]\b", assembly)  # packed or scalar
    assert not re.search(r"vmaskmovp[sd]\s+%|\) \{%k\d\}$", assembly, re.MULTILINE), "masked stores are slow"
    assert operand_kinds.count("p") > 100
    assert operand_kinds.count("s") < 0.05 * len(operand_kinds)
