"""The flag for curves with points on a plate that failed quality control."""

import pandas as pd
import pytest

import eadrm_dist as ed
from eadrm_dist.core.variables import Flag


@pytest.fixture(scope="module")
def screen():
    """Curve a is on a good plate, b on one whose controls overlap, and c on both."""
    controls = {"role": list("nnpp"), "dose": 0, "compound": ""}
    samples = {"role": "s", "dose": [1, 2, 4, 8], "response": [90, 60, 30, 9]}
    tables = [
        pd.DataFrame(columns).assign(plate=plate)
        for plate, compound, negative_control in (("good", "a", 99), ("failed", "b", 50))
        for columns in (
            controls | {"response": [negative_control, 101, 1, 3]},
            *(samples | {"compound": name} for name in (compound, "c")),
        )
    ]
    return ed.read_table(pd.concat(tables), negative="n", positive="p", curve="compound")


def get_flagged_curves(fitted):
    return sorted(fitted["curve"].values[(fitted["flags"] & Flag.FAILED_PLATE > 0).values])


def test_curves_from_a_failed_plate_are_flagged_however_they_are_fitted(screen, tmp_path):
    screen.to_zarr(tmp_path / "screen.zarr", zarr_format=2)
    ed.fit_store(tmp_path / "screen.zarr")
    for fitted in (ed.fit(screen), ed.fit(screen.chunk(curve=1)), ed.open_fit(tmp_path / "screen.zarr")):
        assert get_flagged_curves(fitted) == get_flagged_curves(fitted.eadrm.call_hits(fdr=0.5)) == ["b", "c"]


def test_masking_the_failed_plate_clears_the_flag(screen):
    is_on_good_plate = screen["well_plate"] == list(screen["plates"]).index("good")
    assert get_flagged_curves(ed.fit(screen.assign(weight=is_on_good_plate * 1.0))) == []
