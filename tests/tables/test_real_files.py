"""Files in their makers' layouts give the numbers of the tidy public screens."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import curve_fit

from eadrm_dist import InputError, fit, read_table

NCATS = {"log_dose": 10, "dose_unit": "uM", "curve": "Comp_ID,Readout"}
GDSC = {"negative": "NC-1", "positive": "B", "samples": r"(L\d+)-.*", "curve": "BARCODE,series,DRUG_ID"}
TOXCAST = {"negative": "n", "positive": "m", "samples": "t", "only": {"wllq": 1}, "average": "median"}


def assert_same_points(curves, reference):
    for name, rows in reference.groupby("curve"):
        expected = sorted(zip(rows.dose, rows.response, strict=True))
        np.testing.assert_allclose(sorted(curves[name]), expected, rtol=1e-6, atol=1e-9, err_msg=name)


@pytest.mark.parametrize(
    ("file", "options", "screen", "count"),
    [
        ("as_saved/ncats_cmt1a_generic_format.csv", NCATS, "ncats_cmt1a", 1382),
        ("as_saved/ncats_cmt1a_generic_format.xlsx", NCATS, "ncats_cmt1a", 1382),
        ("as_saved/ncats_cmt1a_ncats_format.csv", NCATS | {"curve": "Sample ID,Sample Data Type"}, "ncats_cmt1a", 400),
        ("as_saved/gdsc_raw_first10plates.csv", GDSC, "gdsc_raw", 44),
        ("plates/gdsc_raw.parquet", GDSC, "gdsc_raw", 8271),
        ("plates/toxcast_acea_ar.parquet", TOXCAST | {"normalise": "inhibition"}, "toxcast_acea_ar", 1845),
    ],
)
def test_original_file_matches_the_tidy_screen(shared_data, get_curve_points, file, options, screen, count):
    curves = get_curve_points(read_table(shared_data / file, **options))
    reference = pd.read_parquet(shared_data / "screens" / f"{screen}.parquet").query("curve in @curves")
    assert len(curves) == reference["curve"].nunique() == count
    assert_same_points(curves, reference)


def test_pubchem_needs_no_options(shared_data, get_curve_points):
    screen = read_table(shared_data / "as_saved" / "pubchem_AID_644_datatable_all.csv")
    assert (screen.sizes["curve"], screen.dose.units, screen.response.units) == (206, "µM", "%")
    curves = {f"SID{name}": points for name, points in get_curve_points(screen).items()}
    assert_same_points(curves, pd.read_parquet(shared_data / "screens" / "pubchem_aid644.parquet"))


def test_doses_option_matches_the_tidy_screen(shared_data, get_curve_points):
    reference = pd.read_parquet(shared_data / "screens" / "cc_ctrp.parquet").query("n_merged == 1")
    curves = get_curve_points(read_table(shared_data / "as_saved" / "cc_ctrp.tsv", doses=np.unique(reference.dose)))
    assert_same_points(curves, reference.dropna(subset="response"))


def test_tecan_plates_with_their_layout(shared_data):
    """The oracle slices the grids by position, and fits them with SciPy."""
    readings, layout = (shared_data / "readers" / name for name in ("tecan.xlsx", "tecan_layout.xlsx"))
    fitted = fit(read_table(readings, layout=layout), models=["ll3"])
    maps = pd.read_excel(layout, sheet_name=None, header=None, engine="openpyxl").values()
    compound, dose = (sheet.iloc[1:7, 1:11].to_numpy() for sheet in maps)
    assert fitted.sizes["curve"] == 12
    for plate, sheet in pd.read_excel(readings, sheet_name=None, header=None, engine="openpyxl").items():
        raw = sheet.iloc[24:30, 1:11].to_numpy(float)
        for name in set(compound.ravel()) - {"vehicle"}:
            x = dose[compound == name].astype(float)
            y = raw[compound == name] / raw[compound == "vehicle"].mean()
            curve = fitted.sel(curve=f"{name}|{plate}")
            np.testing.assert_allclose(
                sorted(zip(curve.dose.values, curve.response.values, strict=True)), sorted(zip(x, y, strict=True))
            )
            (_, log_ec50, _), _ = curve_fit(
                lambda x, top, log_location, slope: top / (1 + (x / np.exp(log_location)) ** slope),
                x,
                y,
                (1, np.log(x).mean(), 1),
            )
            assert curve.location == pytest.approx(np.exp(log_ec50), rel=0.01)


@pytest.mark.parametrize(
    ("file", "options", "readings"),
    [
        ("bmg_omega.csv", {}, {"A3": 673, "C3": 707, "H12": 455}),
        ("envision.csv", {}, {"C2": 611495, "D3": 457291, "N22": 605247}),
        ("gen5.txt", {"read": "630nmAbsRead:630"}, {"C2": 0.377, "H12": 0.194}),
        ("softmax.txt", {"read": 1, "encoding": "cp1252"}, {"A1": 2.2416, "B2": 1.6261}),
        ("layout_grids.csv", {"read": "Killing"}, {"A1": 98, "H11": 8}),
    ],
)
def test_instrument_exports_give_their_readings(shared_data, file, options, readings):
    layout = pd.DataFrame({"Well": list(readings), "Compound": "a", "Dose": range(1, len(readings) + 1)})
    screen = read_table(shared_data / "readers" / file, layout=layout, **options)
    assert screen.response.values.tolist() == [list(readings.values())]


def test_reused_plate_numbers_need_the_plate_option(shared_data):
    path = shared_data / "as_saved" / "breeze_plates.xlsx"
    options = {"negative": "DMSO", "positive": "BzCl", "curve": "DRUG_NAME,SCREEN_NAME"}
    with pytest.raises(InputError, match="--plate 'SCREEN_NAME,PLATE'"):
        read_table(path, **options)
    assert read_table(path, plate="SCREEN_NAME,PLATE", **options).plate_usable.sum() == 16


def test_gr50_matches_published_values(shared_data):
    keys = ["cell_line", "agent", "perturbation", "replicate", "time"]
    screen = read_table(shared_data / "growth" / "counts.tsv", day0="cell_count__time0", curve=keys)
    fitted = fit(screen, models=["ll4"], fixed={"top": 1}, bounds={"bottom": (-1, 1), "slope": (0.1, 5)})
    published = pd.read_csv(shared_data / "growth" / "published.tsv", sep="\t", dtype=dict.fromkeys(keys, str))
    merged = fitted.eadrm.to_table().merge(published, on=keys)
    is_in_range = merged.GR50.between(screen.dose.min().item(), screen.dose.max().item())
    assert is_in_range.sum() == 94
    assert (merged.gr50_relation == np.where(is_in_range, "=", ">")).all()
    np.testing.assert_allclose(merged.gr50[is_in_range], merged.GR50[is_in_range], rtol=0.1)
