import textwrap

import numpy as np
import pytest


@pytest.fixture
def write_text_file(tmp_path):
    """Return a function that writes `text` to a file in `tmp_path` and returns its path."""

    def write_file(text, name="table.csv", encoding="utf-8"):
        path = tmp_path / name
        path.write_bytes((textwrap.dedent(text[1:]) if text.startswith("\n") else text).encode(encoding))
        return path

    return write_file


@pytest.fixture(scope="session")
def get_curve_points():
    """Return a function that converts a screen's measured points to {curve: [(dose, response), ...]}."""

    def get_points(screen):
        doses = np.broadcast_to(screen.dose.values, screen.response.shape).tolist()
        return {
            name: [(dose, response) for dose, response in zip(*points, strict=True) if not np.isnan(response)]
            for name, *points in zip(screen.curve.values.tolist(), doses, screen.response.values.tolist(), strict=True)
        }

    return get_points
