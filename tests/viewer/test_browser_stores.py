"""Plates, exclusions and changes to the store, in a real browser."""

import pandas as pd
import pytest
from playwright.sync_api import expect

import eadrm_dist as ed
from eadrm_dist.store import create_store
from eadrm_dist.viewer.stored_screen import StoredScreen
from tests.viewer.browser_helpers import (
    MARKUP_LABEL,
    download_table,
    get_centre,
    locate_column,
    locate_count,
    on_both_pages,
    type_into,
    wait_until_idle,
)

REFIT_TIMEOUT_MS = 30_000


@pytest.fixture
def plate_store(tmp_path):
    """Three plates, each with the wells of the curve "shared" and of a curve of its own."""
    wells = {
        "well": ["A1", "B1", "A2", "B2", *(f"{row}{column}" for row in "CD" for column in range(3, 7))],
        "role": [*"nnpp", *"s" * 8],
        "dose": [0] * 4 + [1, 2, 4, 8] * 2,
    }
    tables = [
        pd.DataFrame(wells).assign(
            plate=name,
            response=[control, 101, 1, 3, control - 9, 50, 30, 9, 99, 97, 98, 99],
            curve=["shared"] * 8 + [f"only{control}"] * 4,
        )
        for name, control in (("good", 99), (MARKUP_LABEL, 60), ("spilt", 90))
    ]
    create_store(ed.read_table(pd.concat(tables), negative="n", positive="p"), tmp_path / "plates.zarr")
    return tmp_path / "plates.zarr"


def open_writable_viewer(open_screen, store):
    fitted = ed.fit_store(store, progress=False)
    return open_screen("viewer", fitted, store=StoredScreen(store, None, fitted)), fitted


@on_both_pages
def test_moving_between_plates_and_curves_and_seeing_their_exclusions(open_screen, plate_store, kind):
    ed.exclude(plate_store, {"plate": "spilt"})
    ed.exclude(plate_store, {"plate": MARKUP_LABEL}, well="D04")
    page = open_screen(kind, ed.fit_store(plate_store, progress=False))
    expect(locate_column(page, "Plate", "plates")).to_have_text([MARKUP_LABEL, "spilt", "good"])
    expect(locate_column(page, "Excluded", "plates")).to_have_text(["1 well", "whole plate", ""])
    locate_column(page, "Plate", "plates").first.click()
    expect(page.locator("#plate-name")).to_have_text(f"Plate {MARKUP_LABEL}")
    page.mouse.click(*get_centre(page.locator("#plate-plot [data-role=masked]")))
    expect(page.locator("#tooltip")).to_contain_text("D04, excluded")
    expect(page.locator("#curve-name")).to_contain_text("only60")
    expect(page.locator("#curve-notes")).to_contain_text("excluded points")

    # The curve "shared" has wells on every plate, and must keep the one from whose list it is chosen.
    for name in ("spilt", "good"):
        locate_column(page, "Plate", "plates").get_by_text(name).click()
        expect(page.locator("#plate-name")).to_have_text(f"Plate {name}")
        page.click("#list-plate-curves")
        expect(page.locator(".chip")).to_have_text([f"Plate: {name}"])
        expect(locate_count(page)).to_contain_text("2 curves")
        locate_column(page, "curve").get_by_text("shared").click()
        wait_until_idle(page)
        expect(page.locator("#plate-name")).to_have_text(f"Plate {name}")
    expect(page.locator("#plate-details")).to_have_text("Z′ = 0.91")


def test_points_are_excluded_by_keyboard_and_their_record_names_the_plate(open_screen, plate_store):
    page, _ = open_writable_viewer(open_screen, plate_store)
    type_into(page, "search", "only99", delay=10)
    page.focus("#curve-plot")
    for step_count, reason, well in ((1, "bubble", "D03"), (2, "precipitate", "D04")):
        for key in ["ArrowRight"] * step_count + ["Enter"]:
            page.keyboard.press(key)
        expect(page.locator("#tooltip, #exclusion-point").first).to_contain_text(f"plate good, well {well}")
        expect(page.locator("[name=reason]")).to_be_focused()
        page.keyboard.type(f"{reason}\n", delay=20)
        expect(page.locator("#exclusion-outcome")).to_contain_text("Excluded", timeout=REFIT_TIMEOUT_MS)
    record = ed.exclusions(plate_store)
    assert [(entry.reason, "plate=good" in entry.what) for entry in record] == [("bubble", True), ("precipitate", True)]
    expect(locate_column(page, "Excluded", "plates").last).to_have_text("2 wells")


def test_excluding_a_point_and_undoing_that(open_screen, tmp_path):
    screen = ed.simulate(30, seed=3)
    row = ed.fit(screen).eadrm.top_hits(5)["curve"].item(4)
    screen["response"][row, 6] += 0.4
    create_store(screen, store := tmp_path / "screen.zarr")
    page, fitted = open_writable_viewer(open_screen, store)
    original_ec50 = fitted["ec50"].to_numpy()[row]
    locate_column(page, "curve").get_by_text(str(row), exact=True).click()
    expect(page.locator("#curve-name")).to_have_text(f"curve {row}")
    headline = page.text_content("#curve-headline")

    def exclude_point():
        page.mouse.click(*get_centre(page.locator("#curve-plot .points path").nth(6)))
        page.fill("[name=reason]", MARKUP_LABEL)
        page.keyboard.press("Enter")
        outcome = page.locator("#exclusion-outcome")
        expect(outcome).to_contain_text(f"Excluded. Before: {headline}", timeout=REFIT_TIMEOUT_MS)

    exclude_point()
    expect(page.locator("#curve-exclusions")).to_contain_text(MARKUP_LABEL)
    expect(page.locator("#curve-exclusions")).to_contain_text("point=6")
    expect(page.locator("#pending-edits")).to_be_visible()
    refitted_headline = page.text_content("#curve-headline")
    assert refitted_headline != headline
    page.click("#exclusion-outcome button")
    expect(page.locator("#exclusion-outcome")).to_contain_text("Restored", timeout=REFIT_TIMEOUT_MS)
    expect(page.locator("#curve-headline")).to_have_text(headline)
    expect(page.locator("#pending-edits")).to_be_hidden()

    exclude_point()
    ec50 = download_table(page).set_index("curve")["ec50"][row]  # which brings the store up to date
    wait_until_idle(page)
    expect(page.locator("#pending-edits")).to_be_hidden()
    assert any(f"EC50 = {text}" in refitted_headline for text in (f"{ec50:.3g} µM", f"{1000 * ec50:.3g} nM"))
    assert ed.open_fit(store)["ec50"][row] == pytest.approx(ec50)
    page.mouse.click(*get_centre(page.locator("#curve-plot .masked-points path")))
    page.click("#exclusion :text('Undo its exclusion')")
    expect(page.locator("#curve-headline")).to_have_text(headline, timeout=REFIT_TIMEOUT_MS)
    page.click("#pending-edits button")
    expect(page.locator("#pending-edits")).to_be_hidden(timeout=REFIT_TIMEOUT_MS)
    assert [(entry.reason, bool(entry.undone)) for entry in ed.exclusions(store)] == [(MARKUP_LABEL, True)] * 2
    assert ed.open_fit(store)["ec50"][row] == original_ec50


def test_a_point_that_was_drawn_before_the_store_was_replaced_is_not_excluded(open_screen, tmp_path):
    create_store(ed.simulate(1, seed=1), store := tmp_path / "screen.zarr")
    page, _ = open_writable_viewer(open_screen, store)
    create_store(ed.simulate(1, doses=6, seed=2), store, overwrite=True)
    ed.fit_store(store, progress=False)
    for selector, message, exclusion_count in (
        ("#alert", "choose the point again", 0),
        ("#exclusion-outcome", "Excluded", 1),
    ):
        page.mouse.click(*get_centre(page.locator("#curve-plot .points path").nth(2)))
        page.fill("[name=reason]", "bubble")
        page.keyboard.press("Enter")
        expect(page.locator(selector)).to_contain_text(message, timeout=REFIT_TIMEOUT_MS)
        expect(page.locator("#curve-plot .points path")).to_have_count(6 - exclusion_count)
        assert len(ed.exclusions(store)) == exclusion_count


def test_a_read_only_viewer_refuses_a_download_until_an_outside_exclusion_is_fitted(open_screen, plate_store):
    fitted = ed.fit_store(plate_store, progress=False)
    page = open_screen("viewer", fitted, store=StoredScreen(plate_store, None, fitted, is_read_only=True))
    ed.exclude(plate_store, {"plate": "spilt"})
    page.click("#download-rows")
    expect(page.locator("#alert")).to_contain_text("out of date")
    page.click("#alert")
    ed.fit_store(plate_store, progress=False)
    assert download_table(page).set_index("curve")["n_points"]["shared"] == 8
    expect(page.locator("#store-changed")).to_be_visible()
