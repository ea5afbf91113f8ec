"""Encoding of arrays for the JSON that the page receives."""

from base64 import b64encode
from typing import Any

import numpy as np

type Json = dict[str, Any]


def encode_floats(values: np.ndarray, decimals: int | None = None) -> list[Any]:
    """Convert `values` to nested lists that are valid JSON: NaN becomes None, and infinity the largest float."""
    values = values.astype(float) if decimals is None else values.astype(float).round(decimals)
    if np.isfinite(values).all():
        return values.tolist()
    return np.where(np.isnan(values), np.array(None), np.nan_to_num(values)).tolist()


def encode_binary(values: np.ndarray, dtype: str) -> str:
    """Cast `values` to `dtype`, and return their bytes in C order as Base64."""
    return b64encode(values.astype(dtype).tobytes()).decode()
