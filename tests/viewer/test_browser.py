"""The tables and plots in a real browser. What both the report and the viewer can do is tested on both."""

import struct
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr
from playwright.sync_api import expect

import eadrm_dist as ed
from eadrm_dist.core.variables import FLAG_DESCRIPTIONS, Flag
from tests.viewer.browser_helpers import (
    MARKUP_LABEL,
    download_file,
    download_table,
    format_expected_count,
    get_centre,
    locate_column,
    locate_count,
    on_both_pages,
    read_axis,
    read_vertices,
    type_into,
    wait_until_idle,
)

PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}
A4_PRINT_WIDTH = 700


@pytest.fixture(scope="module")
def fitted():
    """Five drugs on four cell lines, in triplicate."""
    labels = {
        "drug": np.repeat(["1036", "10363", "Nutlin 3a", "ABL1;ABL2", MARKUP_LABEL], 12),
        "cell_line": np.tile(np.repeat(["A549", "A5490", "MCF7", MARKUP_LABEL], 3), 5),
    }
    screen = ed.simulate(60, seed=3).assign_coords({name: ("curve", values) for name, values in labels.items()})
    screen["drug"].attrs["heading"] = MARKUP_LABEL
    return ed.fit(screen)


@pytest.fixture(scope="module")
def viability():
    """Triplicate points of a picomolar drug, a drug that is half active at its lowest dose, a stimulant and a blank."""
    dose = np.geomspace(1e-6, 1e-2, 9)
    ec50 = np.array([[7.3e-5], [1e-6], [1e-4], [1e-4]])
    mean = 1 + np.array([[-0.6], [-1], [0.9], [0]]) * dose / (dose + ec50)
    response = np.random.default_rng(0).normal(mean[..., None], 0.02, (4, 9, 3))
    coords = {"curve": ["potent", "complete", "stimulant", "blank"], "dose": ("dose", dose, {"units": "µM"})}
    screen = xr.Dataset({"response": (("curve", "dose", "replicate"), response)}, coords)
    return ed.fit(screen, control=1, full_response=0)


@pytest.fixture(scope="module")
def irregular():
    """A sigmoid with one gross error at 1 µM, and a bell that falls at 0.02 µM and recovers at 10 µM."""
    dose = np.geomspace(1e-3, 100, 11)
    sigmoid, fall, recovery = 100 / (1 + (dose / np.array([[0.3], [0.02], [10]])) ** 1.5)
    response = np.random.default_rng(0).normal(np.array([sigmoid, fall + 100 - recovery])[..., None], 3, (2, 11, 3))
    response[0, 6, 1] = 5000
    coords = {"curve": ["spiked", "bell"], "dose": ("dose", dose, {"units": "µM"})}
    screen = xr.Dataset({"response": (("curve", "dose", "replicate"), response)}, coords)
    return ed.fit(screen, control=100, full_response=0)


@on_both_pages
def test_a_search_can_be_typed_slowly_and_shows_its_first_curve(open_screen, fitted, kind):
    page = open_screen(kind, fitted)
    type_into(page, "search", "1036 A549")
    expect(page.locator("[name=search]")).to_have_value("1036 A549")
    expect(locate_count(page)).to_have_text(format_expected_count(fitted.eadrm.select(drug="1036", cell_line="A549")))
    expect(page.locator("#curve-name")).to_have_text("1036 · A549")

    for search, labels in {
        "1036, mcf-7": {"drug": "1036", "cell_line": "MCF7"},
        "abl1": {"drug": "ABL1;ABL2"},
        "nutlin-3a": {"drug": "Nutlin 3a"},
        "103": {"drug": ["1036", "10363"]},
    }.items():
        type_into(page, "search", search, delay=10)
        expect(locate_count(page)).to_have_text(format_expected_count(fitted.eadrm.select(**labels)))
        expected_note = "No label is “103”, so these only contain it." if search == "103" else ""
        expect(page.locator("#curves [data-part=substrings]")).to_have_text(expected_note)

    type_into(page, "search", "10-36", delay=10)  # punctuation between digits counts
    expect(locate_count(page)).to_have_text("0 curves, 0 hits")
    expect(page.locator("#no-curve")).to_be_visible()
    expect(page.locator("#curve-plot")).to_be_hidden()


@on_both_pages
def test_filtering_sorting_paging_and_downloading(open_screen, fitted, kind):
    page = open_screen(kind, fitted)
    ranked = fitted.eadrm.top_hits(60)
    expect(locate_column(page, "curve")).to_have_text(list(map(str, ranked["curve"].values[:20])))
    page.click("#curves [data-part=next]")
    expect(locate_column(page, "Rank").first).to_have_text("21")

    page.click("#curves summary")
    page.select_option("[name=call]", "hit")
    type_into(page, "ec50.to", "10")
    assert (ranked["ec50_relation"] == ">").any()  # the EC50 of such a curve is 10 too, but only as a bound
    expected = ranked.isel(curve=ranked["ec50_relation"].isin(["<", "="]))
    expect(locate_count(page)).to_have_text(format_expected_count(expected))
    marker_paths = page.locator("#volcano .markers path").evaluate_all("paths => paths.map(p => p.getAttribute('d'))")
    assert "".join(marker_paths).count("M") == expected.sizes["curve"]
    page.click("#curves th button:text-is('Hill')")
    expected = expected.sortby("hill")
    expect(locate_column(page, "curve").first).to_have_text(str(expected["curve"].item(0)))
    table = download_table(page)
    assert list(table["curve"]) == list(expected["curve"])
    np.testing.assert_allclose(table["ec50"], expected["ec50"])

    page.click("#clear-filters")
    type_into(page, "label.cell_line", "A549", delay=10)
    page.select_option("[name=flag]", "not flagged")
    expected = fitted.isel(curve=(fitted["flags"] == 0) & (fitted["cell_line"] == "A549"))
    expect(locate_count(page)).to_have_text(format_expected_count(expected))


@on_both_pages
def test_effects_are_filtered_from_the_untreated_level_and_doses_have_readable_units(open_screen, viability, kind):
    page = open_screen(kind, viability)
    assert abs(viability["effect"].sel(curve="complete")) < 0.6
    page.click("#curves summary")
    type_into(page, "effect.from", "0.8")
    expect(locate_column(page, "curve")).to_have_text(["complete", "stimulant"])
    page.select_option("[name=direction]", "falling")
    expect(locate_column(page, "curve")).to_have_text(["complete"])

    page.click("#clear-filters")
    page.select_option("[name=direction]", "falling")
    type_into(page, "ec50.from", "20 pM", delay=10)
    expect(locate_column(page, "curve")).to_have_text(["potent"])
    potent = viability.sel(curve="potent")
    ec50_text = f"{1e6 * potent['ec50'].item():.3g} pM"
    expect(locate_column(page, "EC50")).to_have_text([ec50_text])
    expect(page.locator("#curve-headline")).to_contain_text(
        f"EC50 = {ec50_text} (95% CI {1e6 * potent['ec50_low'].item():.3g} to"
    )
    expect(page.locator("#curve-details")).to_contain_text(f"plateau {potent['plateau'].item():.3g}")
    expect(page.locator("#curve-plot .legend")).to_contain_text("baseline, plateau")
    type_into(page, "ec50.from", "20 kg", delay=10)
    expect(page.locator("#filter-chips")).to_contain_text("20 kg (not a number, so ignored)")


def test_the_plot_shows_the_estimate_and_the_means_where_its_axes_say(open_screen, viability):
    page = open_screen("report", viability)
    locate_column(page, "curve").get_by_text("potent").click()
    page.check("#show-means")
    expect(page.locator("#curve-plot .legend")).to_contain_text("mean ± SD")
    expect(page.locator("#curve-plot .x-axis text").last).to_have_text("dose (nM)")
    to_log_nanomolar = read_axis(page, "curve-plot", "x", np.log10)
    to_response = read_axis(page, "curve-plot", "y")
    potent = viability.sel(curve="potent")
    x, y = read_vertices(page.locator("#curve-plot .estimate path"))
    np.testing.assert_allclose(to_response(y), potent.eadrm.predict(10 ** to_log_nanomolar(x) / 1000), atol=2e-3)

    bars = page.locator("#curve-plot .error-bars path").evaluate_all(
        "paths => paths.map(path => path.getBBox()).map(box => [box.y, box.y + box.height])"
    )
    mean = potent["response"].mean("replicate")
    sd = potent["response"].std("replicate", ddof=1)
    np.testing.assert_allclose(to_response(np.array(bars)).T, [mean + sd, mean - sd], atol=1e-3)


@on_both_pages
def test_a_gross_error_is_an_open_marker_at_the_edge_and_a_bell_ends_at_its_peak(open_screen, irregular, kind):
    page = open_screen(kind, irregular)
    locate_column(page, "curve").get_by_text("spiked").click()
    expect(page.locator("#curve-plot .legend")).to_contain_text("outlier, left out")
    expect(page.locator("#curve-plot .points path")).to_have_count(irregular["response"][0].size - 1)
    expect(page.locator("#curve-plot .off-scale")).to_have_text("↑ 5000")
    assert read_axis(page, "curve-plot", "y")(0) < 130  # the response at the top of the plot
    page.mouse.move(*get_centre(page.locator("#curve-plot .outliers path")))
    expect(page.locator("#tooltip")).to_have_text("5000 at 1 µM")
    page.check("#show-means")
    expect(page.locator("#curve-plot .legend")).to_contain_text("mean ± SD")
    assert read_axis(page, "curve-plot", "y")(0) < 130

    locate_column(page, "curve").get_by_text("bell").click()
    expect(page.locator("#curve-plot .legend")).to_contain_text("estimate, up to the peak")
    to_log_dose = read_axis(page, "curve-plot", "x", np.log10)
    expect(page.locator("#curve-plot .x-axis text").last).to_have_text("dose (µM)")
    for layer in ("estimate", "band"):
        x, _ = read_vertices(page.locator(f"#curve-plot .{layer} path"))
        assert 0.1 < 10 ** to_log_dose(x.max()) < 3.2


@on_both_pages
def test_the_address_restores_the_view(open_screen, open_url, fitted, kind):
    page = open_screen(kind, fitted)
    type_into(page, "search", "MCF7", delay=10)
    page.select_option("[name=call]", "hit")
    page.click("#curves th button:text-is('q')")
    page.click("#curves th button:text-is('q')")
    wait_until_idle(page)
    for index in (1, 2):
        page.locator("#curves tbody input").nth(index).check()
    expect(page.locator("#curve-plot .estimate")).to_have_count(2)
    selectors = ("#curves tbody", "#curve-plot .legend", "#filter-chips")
    expected_texts = [page.text_content(selector) for selector in selectors]

    linked_page = open_url(page.url)
    assert [linked_page.text_content(selector) for selector in selectors] == expected_texts
    expect(linked_page.locator("[name=search]")).to_have_value("MCF7")
    expect(linked_page.locator("#curves tbody input:checked")).to_have_count(2)

    for _ in range(5):
        page.go_back()
    expect(locate_count(page)).to_have_text(format_expected_count(fitted.eadrm.select(cell_line="MCF7")))
    page.go_back()  # the keystrokes share one entry
    expect(page.locator("[name=search]")).to_have_value("")
    expect(locate_count(page)).to_have_text(format_expected_count(fitted))


@on_both_pages
def test_rows_chosen_by_keyboard_are_overlaid_saved_and_downloaded(open_screen, fitted, kind):
    page = open_screen(kind, fitted)
    page.focus("#curves summary")
    for key in ("Tab", "Tab", "Space", "ArrowDown", "ArrowDown", "Space", "Tab"):
        page.keyboard.press(key)
        wait_until_idle(page)
    expect(page.locator("#curves [data-part=page]")).to_be_focused()  # the headings and the rows are a tab stop each
    expected_rows = fitted.eadrm.top_hits(3)["curve"].values[[0, 2]].tolist()
    type_into(page, "search", "onerror MCF7", delay=10)  # the choice outlasts a search
    expected_rows.append(int(locate_column(page, "curve").last.text_content()))
    page.locator("#curves tbody input").last.check()
    expect(page.locator("#curve-plot .estimate")).to_have_count(3)
    assert sorted(download_table(page, "#download-chosen")["curve"]) == sorted(expected_rows)

    svg = ElementTree.parse(download_file(page, "[data-save=svg]").path()).getroot()
    assert len(svg.findall(".//{*}g[@class='estimate']")) == 3
    assert MARKUP_LABEL in "".join(svg.itertext())
    png = download_file(page, "[data-save=png]").path().read_bytes()
    assert (png[1:4], struct.unpack(">II", png[16:24])) == (b"PNG", (1920, 1080))


@on_both_pages
def test_clicks_on_plots_show_curves_and_markup_in_labels_stays_text(open_screen, fitted, kind):
    # Two curves lie a pixel or two apart, away from the others.
    edited = fitted.copy(deep=True)
    edited["effect"][[0, 59]] = [4.97, 5]
    edited["q_value"][[0, 59]] = 0.5
    page = open_screen(kind, edited, MARKUP_LABEL)
    expect(page.locator("h1")).to_have_text(MARKUP_LABEL)
    expect(page.locator("#curves th").nth(1)).to_have_text(MARKUP_LABEL)
    to_effect = read_axis(page, "volcano", "x")
    to_significance = read_axis(page, "volcano", "y")
    page.locator("#volcano").scroll_into_view_if_needed()
    box = page.locator("#volcano").bounding_box()
    for row, name in ((0, "1036 · A549"), (59, f"{MARKUP_LABEL} · {MARKUP_LABEL}")):
        (x,) = (to_effect - edited["effect"].item(row)).roots
        (y,) = (to_significance + np.log10(0.5)).roots
        page.mouse.click(box["x"] + x, box["y"] + y)
        expect(page.locator("#tooltip")).to_have_text(name)
        expect(page.locator("#curve-name")).to_have_text(name)
    expect(page.locator("#curve-plot .legend")).to_contain_text("2 replicates")

    page.mouse.move(box["x"] + x - 12, box["y"] + y - 12)
    page.mouse.down()
    page.mouse.move(box["x"] + x + 12, box["y"] + y + 12)
    page.mouse.up()
    wait_until_idle(page)
    assert read_axis(page, "volcano", "x")[1] < to_effect[1] / 5

    drug, line = (fitted["activity_area"].groupby(label).mean().idxmax().item() for label in ("drug", "cell_line"))
    page.locator("#heat-map image").first.click(position={"x": 5, "y": 5})
    expect(locate_column(page, MARKUP_LABEL)).to_have_text([drug] * 3)
    expect(page.locator("#curve-name")).to_have_text(f"{drug} · {line}")
    expect(page.locator(".chip")).to_have_text([f"{MARKUP_LABEL}: {drug}", f"cell_line: {line}"])
    page.locator(".chip").first.click()
    expect(locate_count(page)).to_have_text(format_expected_count(fitted.eadrm.select(cell_line=line)))


def test_no_cell_is_cut_and_headings_and_flags_are_explained(open_screen, fitted):
    flags = Flag.SLOPE_NOT_DETERMINED | Flag.SHIFTED_AT_LOWEST_DOSE | Flag.POOR_FIT
    drugs = ("curve", np.tile(["Camptothecin", "N-(4-chlorophenyl)-2,6-dimethylimidazo[1,2-a]pyridin-3-amine"], 30))
    page = open_screen("report", fitted.assign(flags=fitted["flags"] | flags.value).assign_coords(drug=drugs))
    overflowing = page.locator("#curves :is(.table-scroller, th, td)").evaluate_all(
        "elements => elements.filter(element => element.scrollWidth > element.clientWidth).length"
    )
    assert overflowing == 0
    assert page.locator("#curve-plot").bounding_box()["width"] > 450
    page.locator("#curves .note", has_text="poor fit").first.hover()
    expect(page.locator("#tooltip")).to_have_text(FLAG_DESCRIPTIONS[Flag.POOR_FIT])
    page.focus("#curves th button:text-is('q')")
    expect(page.locator("#tooltip")).to_contain_text("false discovery rate")


def test_a_partial_report_says_so_and_keeps_replicates_together(open_screen, fitted):
    page = open_screen("report", fitted, curves=20)
    expect(page.locator("#contents")).to_contain_text("holds 18 of the 60 curves")
    assert download_file(page, "#download-rows").suggested_filename == "partial_from_18_of_60_curves.csv"
    table = download_table(page)
    assert set(table.groupby([MARKUP_LABEL, "cell_line"]).size()) == {3}
    assert table["curve"][0] == fitted.eadrm.top_hits(1)["curve"].item()
    expect(page.locator("#omitted-warning")).to_be_hidden()
    type_into(page, "search", "54", delay=10)
    expect(page.locator("#omitted-warning")).to_be_visible()
    type_into(page, "search", "A54", delay=10)
    expect(page.locator("#curves [data-part=substrings]")).to_contain_text("No label in this report is “A54”")


def test_an_unfinished_fit_has_a_banner(open_screen, fitted):
    unfinished = fitted.assign(q_value=fitted["q_value"] * np.nan, active=fitted["active"] & False)
    del unfinished.attrs["eadrm_complete"]
    page = open_screen("report", unfinished)
    expect(page.locator("#unfinished")).to_be_visible()
    expect(page.locator("#curve-headline")).to_contain_text("hit call pending")


def test_in_print_the_curve_precedes_the_table_and_covers_nothing(open_screen, fitted):
    page = open_screen("report", fitted, device={"viewport": {"width": A4_PRINT_WIDTH, "height": 1000}})
    page.emulate_media(media="print")
    for _ in range(2):  # with the phone's panel closed, and then open
        expect(page.locator("#curve-plot svg")).to_be_visible()
        panel = page.locator("#panel").bounding_box()
        table = page.locator("#curves table").bounding_box()
        assert panel["y"] + panel["height"] <= table["y"]
        assert table["x"] + table["width"] <= A4_PRINT_WIDTH
        expect(page.locator("[name=search]")).to_be_hidden()
        locate_column(page, "Rank").nth(3).click()
        wait_until_idle(page)


def test_on_a_phone_a_plot_scrolls_and_the_tapped_curve_is_in_view(open_screen, fitted):
    page = open_screen("report", fitted, device=PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
    x, y = get_centre(page.locator("#volcano"))
    initial_scroll = page.evaluate("scrollY")
    devtools = page.context.new_cdp_session(page)
    for event, distance in (("touchStart", 0), ("touchMove", 40), ("touchMove", 90), ("touchEnd", 90)):
        devtools.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": [{"x": x, "y": y - distance}]})
    page.wait_for_function(f"() => scrollY > {initial_scroll + 30}")
    expect(page.locator("#curve-plot")).not_to_be_in_viewport()
    locate_column(page, "Rank").nth(3).tap()
    expect(page.locator("#curve-plot")).to_be_in_viewport(ratio=1)
    page.tap("#close-panel")
    expect(page.locator("#curve-plot")).not_to_be_in_viewport()
