"""Helpers that use the page as a person would, and read what it shows."""

import re

import numpy as np
import pandas as pd
import pytest

MARKUP_LABEL = '</script><img src=x onerror="window.injected=1">$$\\x$$ @name'
KEYSTROKE_DELAY_MS = 150  # longer than the page's debounce, so that the table is redrawn between keys
on_both_pages = pytest.mark.parametrize("kind", ["report", "viewer"])


def wait_until_idle(page):
    page.wait_for_selector("body[aria-busy=false]")


def type_into(page, name, text, delay=KEYSTROKE_DELAY_MS):
    """Replace the text of the field `name`, key by key. The keys go to whichever element has the focus."""
    page.click(f'[name="{name}"]')
    page.keyboard.press("Control+a")
    page.keyboard.type(text, delay=delay)
    wait_until_idle(page)


def locate_count(page, table="curves"):
    return page.locator(f"#{table} [data-part=count]")


def locate_column(page, title, table="curves"):
    index = page.locator(f"#{table} thead tr > *").all_text_contents().index(title)
    return page.locator(f"#{table} tbody td:nth-child({index + 1})")


def format_expected_count(curves):
    curve_count = curves["active"].size
    hit_count = int(curves["active"].sum())
    return f"{curve_count} curve{'s' * (curve_count != 1)}, {hit_count} hit{'s' * (hit_count != 1)}"


def download_file(page, button):
    with page.expect_download() as download:
        page.click(button)
    return download.value


def download_table(page, button="#download-rows"):
    return pd.read_csv(download_file(page, button).path())


def get_centre(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def read_axis(page, plot, axis, transform=float):
    """Return the linear map from SVG pixels to the `transform` of the values that an axis is labelled with."""
    ticks = page.locator(f"#{plot} .{axis}-axis text").evaluate_all(
        f"texts => texts.slice(0, -1).map(text => [text.getAttribute('{axis}'), text.textContent])"
    )
    pixels, values = np.array(ticks, float).T
    return np.poly1d(np.polyfit(pixels, list(map(transform, values)), 1))


def read_vertices(locator):
    """Return the x and the y of the vertices of an SVG path that consists of straight lines."""
    return np.array(re.findall(r"[ML](\S+?) ([^ML]+)", locator.get_attribute("d")), float).T
