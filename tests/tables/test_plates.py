import statistics

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from eadrm_dist import InputError, fit, read_table
from eadrm_dist.tables import import_table, normalise_plates, to_table

NEGATIVE = [1000, 1100, 1500]
POSITIVE = [90, 100, 140]
SAMPLES = [1150, 900, 400, 120]
CONTROLS = {"negative": "neg", "positive": "pos"}


def make_plate(name, gain=1):
    rows = [(f"A{i}", "neg", "", None, raw) for i, raw in enumerate(NEGATIVE, 1)]
    rows += [(f"B{i:02}", "pos", "", None, raw) for i, raw in enumerate(POSITIVE, 1)]
    rows += [(f"AA{i}", "test", f"drug {name}", 10.0**i, raw) for i, raw in enumerate(SAMPLES, 1)]
    frame = pd.DataFrame(rows, columns=["well", "role", "compound", "conc", "signal"])
    return frame.assign(plate=name, signal=frame.signal * gain)


@pytest.fixture
def wells():
    return pd.concat([make_plate("P1"), make_plate("P2", gain=3)])


@pytest.mark.parametrize("average", ["mean", "median"])
@pytest.mark.parametrize(
    ("scale", "no_effect", "full_effect"), [("fraction", 1, 0), ("viability", 100, 0), ("inhibition", 0, 100)]
)
def test_each_plate_is_normalised_to_its_controls(wells, average, scale, no_effect, full_effect):
    screen = read_table(wells, average=average, normalise=scale, **CONTROLS)
    negative, positive = map(getattr(statistics, average), (NEGATIVE, POSITIVE))
    expected = [full_effect + (no_effect - full_effect) * (raw - positive) / (negative - positive) for raw in SAMPLES]
    np.testing.assert_allclose(screen.response, [expected, expected])
    assert screen.response.attrs["control_level"] == no_effect
    assert screen.response.attrs["full_response"] == full_effect
    assert screen.raw.values[0].tolist() == SAMPLES


def test_without_positive_controls_the_background_is_zero(wells):
    screen = read_table(wells, negative="neg", samples="test")
    np.testing.assert_allclose(screen.response[0], np.divide(SAMPLES, 1200))


def test_plate_quality_statistics_match_their_formulas(wells):
    quality = read_table(wells, **CONTROLS).sel(plates="P2")
    negative_sd, positive_sd = map(statistics.stdev, (NEGATIVE, POSITIVE))
    assert quality.plate_z_prime.item() == pytest.approx(1 - 3 * (negative_sd + positive_sd) / (1200 - 110))
    assert quality.plate_signal_to_background.item() == pytest.approx(1200 / 110)
    assert quality.plate_negative_cv.item() == pytest.approx(negative_sd / 1200)
    assert quality.plate_positive_cv.item() == pytest.approx(positive_sd / 110)


def test_well_names_and_numbers_are_parsed(wells):
    screen = read_table(wells, **CONTROLS)
    assert screen.well_plate.values[:, 0].tolist() == [0, 1]
    assert (screen.well_row.values[0].tolist(), screen.well_column.values[0].tolist()) == ([27] * 4, [1, 2, 3, 4])
    assert screen.control_row.values[:6].tolist() == [1, 1, 1, 2, 2, 2]
    numbered = read_table(make_plate("P").assign(well=[1, 2, 3, 4, 5, 384, 24, 25, 26, 49]), **CONTROLS)
    assert (numbered.well_row.values.tolist(), numbered.well_column.values.tolist()) == (
        [[1, 2, 2, 3]],
        [[24, 1, 2, 1]],
    )


def test_a_plate_without_controls_is_reported_and_kept(wells, caplog):
    screen = read_table(wells.query("plate == 'P1' or role != 'pos'"), **CONTROLS)
    assert screen.plate_usable.values.tolist() == [True, False]
    assert screen.response[1].isnull().all()
    assert screen.raw[1].notnull().all()
    assert "(P2)" in caplog.text


def test_unknown_role_error_lists_the_actual_roles(wells):
    with pytest.raises(InputError, match="'neg', 'pos', 'test'"):
        read_table(wells, negative="DMSO")


def test_the_same_plate_name_in_two_files_is_two_plates():
    screen = read_table([make_plate("P"), make_plate("P", gain=3).replace("drug P", "other")], **CONTROLS)
    np.testing.assert_allclose(screen.response[0], screen.response[1])


def test_controls_of_different_cell_lines_are_not_pooled(wells):
    wells = wells.rename(columns={"plate": "cell line"}).assign(plate="P")
    with pytest.raises(InputError, match="--plate 'cell line,plate'"):
        read_table(wells, **CONTROLS)
    assert read_table(wells, plate="plate,cell line", **CONTROLS).plate_negative.values.tolist() == [1200, 3600]


def test_a_fitted_plate_screen_is_ordinary_xarray(wells, tmp_path):
    import_table(wells, tmp_path / "screen.zarr", **CONTROLS)
    fitted = fit(xr.open_zarr(tmp_path / "screen.zarr").load(), models=["constant"])
    subset = fitted.where(fitted.plate == "P2", drop=True)
    assert (subset.sizes["curve"], subset.plate_z_prime.dims) == (1, ("plates",))
    assert fitted.groupby("plate").first().sizes["plate"] == 2
    assert to_table(fitted)["plate"].tolist() == ["P1", "P2"]


def test_curve_qc_masks_and_records():
    responses = {"good": [0.5, 0.52, 0.1], "bumpy": [1, 0.4, 1], "high": [0.5, 0.6, 0.7], "dead": [0, 0, 0]}
    table = pd.DataFrame.from_dict(responses, "index", columns=["1", "2", "3"])
    screen = read_table(table, monotonic=0.1, scale_to_lowest=True, valid_range=(-0.05, 1.3))
    assert screen.raw.values.tolist() == list(responses.values())
    np.testing.assert_allclose(screen.response[0], [1, 1.04, 0.2])
    assert screen.weight.values.tolist() == [[1] * 3, [0] * 3, [0] * 3, [0] * 3]
    results = to_table(fit(screen, models=["constant"]))
    assert results["qc"].tolist() == ["", "not_monotonic", "out_of_range", "not_scalable"]
    assert results["n_points"].tolist() == [3, 0, 0, 0]


@pytest.mark.parametrize("options", [{}, {"average": "median", "normalise": "inhibition"}, {"scale_to_lowest": True}])
def test_masking_a_control_equals_deleting_it(wells, options):
    screen = read_table(wells, **CONTROLS, **options)
    xr.testing.assert_identical(normalise_plates(screen), screen)

    masked = screen.assign_coords(control_weight=screen.control_weight.where(screen.control_raw != 1500, 0))
    weighted = read_table(wells.assign(w=wells.signal != 1500), weight="w", **CONTROLS, **options)
    expected = read_table(wells.query("signal != 1500"), **CONTROLS, **options)
    assert not expected.plate_negative.equals(screen.plate_negative)
    for actual in (normalise_plates(masked), normalise_plates(masked.chunk(curve=1)), weighted):
        np.testing.assert_array_equal(actual.response, expected.response)
        np.testing.assert_array_equal(actual.plate_z_prime, expected.plate_z_prime)


@pytest.mark.parametrize("average", ["mean", "median"])
def test_unrecorded_average_is_inferred(wells, average):
    screen = read_table(wells, average=average, normalise="inhibition", **CONTROLS).drop_vars("control_weight")
    del screen.plate_negative.attrs["average"], screen.response.attrs["full_response"]
    np.testing.assert_array_equal(normalise_plates(screen).response, screen.response)


def test_duplicate_wells_reveal_plates_with_one_name(wells):
    wells = wells.rename(columns={"plate": "batch"}).assign(plate=1, stamp=range(len(wells)))
    with pytest.raises(InputError, match="--plate 'batch,plate'"):
        read_table(wells, **CONTROLS)
    assert read_table(wells, plate="batch,plate", **CONTROLS).plate_negative.values.tolist() == [1200, 3600]


@pytest.mark.parametrize(
    ("name", "responses", "expected"),
    [
        ("% Inhibition", [20, 20, 60, 100], [0, 0, 50, 100]),
        ("inhibition", [0.2, 0.2, 0.6, 1], [0, 0, 0.5, 1]),
        ("% Viability", [80, 80, 40, 0], [100, 100, 50, 0]),
        ("signal", [2, 2, 4, 20], [1, 1, 2, 10]),
    ],
)
def test_scaling_to_the_lowest_dose_keeps_the_full_effect(name, responses, expected):
    screen = read_table(pd.DataFrame({"dose": [1, 2, 3, 4], name: responses}), scale_to_lowest=True)
    np.testing.assert_allclose(screen.response[0], expected, atol=1e-12)


def test_percentage_starting_at_zero_needs_a_scale():
    table = pd.DataFrame({"dose": [1, 2, 3, 4], "% effect": [2, 20, 70, 100]})
    with pytest.raises(InputError, match="--normalise inhibition"):
        read_table(table, scale_to_lowest=True)
    screen = read_table(table, scale_to_lowest=True, normalise="inhibition")
    assert screen.response[0, [0, 3]].values.tolist() == [0, 100]
