"""The digests in a fit's records, which identify what was fitted."""

import hashlib
import json
from typing import Any

import numpy as np

from eadrm_dist.core.screen import Screen
from eadrm_dist.pipeline.blocks import BlockInput


def compute_fingerprint(inputs: BlockInput) -> str:
    """Return a SHA-256 digest of a block's doses, responses, weights, runs, groups and failed plates.

    It is unchanged when curves are padded, or when shared doses or weights are repeated for each curve.
    """
    digest = hashlib.sha256()
    has_response = np.isfinite(inputs.points.response).any(axis=0)
    for field in inputs.points:
        values = field if has_response.all() else np.compress(has_response, field, axis=1)
        bits = values.view(np.int64)
        if (bits[-1] == bits[0]).all() and (bits == bits[0]).all():  # the first test is a cheap early exit
            values = values[:1]
        digest.update(repr((inputs.points.curve_count, values.shape)).encode())
        digest.update(values.data)
    if inputs.run is not None:
        digest.update(np.compress(has_response, inputs.run, axis=1).data)
    if inputs.failed_plate_mask.any():
        digest.update(inputs.failed_plate_mask.tobytes())
    if inputs.group_names != [""]:
        digest.update(repr(inputs.group_names).encode() + inputs.group_indices.tobytes())
    return digest.hexdigest()


def hash_json(value: Any) -> str:
    """Return a SHA-256 digest of JSON-serialisable data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def hash_shared_doses(screen: Screen) -> str | None:
    """Return a SHA-256 digest of the doses, or None unless all curves share them."""
    if set(screen.dose.dims) & set(screen.curve_dims):
        return None
    return hashlib.sha256(np.ascontiguousarray(screen.dose, np.float64).data).hexdigest()
