"""Parallel compilation. Numba compiles one kernel at a time, so subprocesses fill its cache with the others."""

import json
import subprocess
import sys
from collections.abc import Generator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from subprocess import DEVNULL

import numpy as np

from eadrm_dist.core.points import Points
from eadrm_dist.core.response_scale import resolve_scale
from eadrm_dist.fitting.batch import make_single_batch
from eadrm_dist.fitting.estimate import CurveOutline, CurvePrior, Posterior
from eadrm_dist.fitting.likelihood import get_likelihood
from eadrm_dist.fitting.methods import fit_points
from eadrm_dist.inference.prior import Prior, ResponseLevels
from eadrm_dist.models import MODELS
from eadrm_dist.settings import Settings
from eadrm_dist.simd.cache import get_cache_directory
from eadrm_dist.simd.compilation import observe_compilation

MAX_COMPILER_PROCESSES = 4
ESTIMATE_TARGET = "estimate"
KERNEL_SETTING_NAMES = ("method", "loss", "estimate", "response_type", "control", "full_response")
COMPILER_SCRIPT = f"import sys; from {__name__} import compile_targets; compile_targets(*sys.argv[1:])"
# The main process compiles the test first and then this model, to estimate the noise. Only a spare core gets it sooner.
NOISE_MODEL = "ll4"


@contextmanager
def precompile_kernels(settings: Settings, core_count: int) -> Generator[None]:
    """If this process starts to compile, have subprocesses compile the kernels that it will need later."""
    models_by_family = {MODELS[name].family.name: name for name in map(str, settings.models) if name in MODELS}
    for name in ("constant", NOISE_MODEL):
        models_by_family.pop(MODELS[name].family.name, None)
    targets = [ESTIMATE_TARGET] * (settings.estimate == "average") + [*reversed(models_by_family.values()), NOISE_MODEL]
    process_count = min(core_count - 1, len(targets), MAX_COMPILER_PROCESSES) if get_cache_directory() else 0
    settings_json = json.dumps({name: getattr(settings, name) for name in KERNEL_SETTING_NAMES})
    pending_batches = [targets[start::process_count] for start in range(process_count)]

    def start_compilers(seconds: float) -> None:
        while pending_batches:
            command = [sys.executable, "-P", "-c", COMPILER_SCRIPT, settings_json, *pending_batches.pop()]
            with suppress(OSError):  # this process compiles whatever they do not
                process = stack.enter_context(subprocess.Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL))
                stack.callback(process.kill)

    with ExitStack() as stack, observe_compilation(start_compilers):
        yield


def compile_targets(settings_json: str, *targets: str) -> None:
    """Compile each of `targets`, a model name or `ESTIMATE_TARGET`, by running it on one synthetic curve."""
    settings = Settings.from_json(settings_json)
    dose = np.geomspace(0.01, 100, 8)[None]
    points = Points(dose, 1 / (1 + dose), np.full_like(dose, 20))
    for target in targets:
        if target == ESTIMATE_TARGET:
            compile_estimate(points, settings)
        else:
            list(fit_points(points, replace(settings, models=(target,))))


@np.errstate(all="ignore")
def compile_estimate(points: Points, settings: Settings) -> None:
    """Run the posterior of one curve with placeholder inputs. Real ones would wait for the kernel of the test."""
    control, full_response = resolve_scale(points, settings)
    prior = Prior(ResponseLevels(control=control, full_response=full_response))
    outline = CurveOutline(np.array([[1.0], [0.0]]), np.zeros(1), *np.zeros((4, 1), bool))
    curve_prior = CurvePrior(1.0, 1.0, 1.0, 1.0, 0.5, prior.components)
    mean_bounds = get_likelihood(settings).mean_bounds
    Posterior(
        make_single_batch(points), outline, curve_prior, prior.apply_scale(settings), mean_bounds
    ).compute_estimate()
