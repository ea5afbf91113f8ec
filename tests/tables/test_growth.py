"""Cell counts become GR values, and a fit of those reports the GR50."""

import numpy as np
import pandas as pd
import pytest

from eadrm_dist import InputError, fit, read_table

DOSES = np.geomspace(0.001, 10, 9)


def compute_gr(dose, gr_inf=-0.5):
    return gr_inf + (1 - gr_inf) / (1 + dose / 0.1)


def compute_counts(gr_values, day0=500, doublings=2):
    """Return the final counts of cells that divide at log2(1 + GR) times the untreated rate."""
    return day0 * (1 + gr_values) ** doublings


def make_count_table(**curves):
    parts = [pd.DataFrame({"drug": name, "dose": DOSES, "count": compute_counts(gr)}) for name, gr in curves.items()]
    return pd.concat(parts).assign(start=500, control=2000)


def test_gr50_is_where_the_curve_passes_one_half():
    noise = np.random.default_rng(0).normal(0, 0.004, (3, len(DOSES)))
    curves = make_count_table(
        kills=compute_gr(DOSES) + noise[0],
        slows=compute_gr(DOSES, 0.7) + noise[1],
        potent=compute_gr(1000 * DOSES) + noise[2],
    )
    results = fit(read_table(curves, day0="start")).eadrm.to_table()
    assert results.gr50_relation.tolist() == ["=", ">", "<"]
    np.testing.assert_allclose(results.gr50, [0.05, 10, 0.001], rtol=0.05)
    assert "gr50" not in fit(read_table(curves))


def test_untreated_counts_come_from_a_column_a_zero_dose_or_wells():
    samples = make_count_table(a=compute_gr(DOSES))
    with_zero_dose = pd.concat([samples, samples[:1].assign(dose=0, count=2000)]).drop(columns="control")
    controls = pd.DataFrame({"drug": ["DMSO", "T0", "blank"], "count": [2000, 500, 0]})
    wells = pd.concat([samples[["drug", "dose", "count"]], controls]).eval("count = count + 40")
    for screen in (
        read_table(samples, day0="start"),
        read_table(with_zero_dose, day0="start").isel(point=slice(1, None)),
        read_table(wells, day0="T0", negative="DMSO", positive="blank"),
    ):
        np.testing.assert_allclose(screen.response[0], compute_gr(DOSES))


def test_cells_that_did_not_grow_have_no_growth_rate(caplog):
    assert read_table(make_count_table(a=compute_gr(DOSES)).assign(control=400), day0="start").response.count() == 0
    assert "9 counts have no growth rate" in caplog.text
    with pytest.raises(InputError, match="--untreated"):
        read_table(make_count_table(a=compute_gr(DOSES)).drop(columns="control"), day0="start")
