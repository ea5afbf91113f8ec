"""Plate maps and plots of plate quality, and the tables of plates and wells that they share with the viewer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
lazy from matplotlib.axes import Axes
lazy from matplotlib.lines import Line2D

from eadrm_dist.core.points import IntArray
from eadrm_dist.core.screen import EXCLUSION_COUNT_VARIABLE, Screen
from eadrm_dist.errors import InputError
from eadrm_dist.plots import style
from eadrm_dist.plots.text_formatting import join_phrases
from eadrm_dist.tables.wells import PLATE_SHAPES, format_row_label

DEFAULT_PLATE_COUNT = 6
MAX_PLATES_PER_FIGURE = 48
PLATE_PANEL_SIZE = (4.6, 3.6)  # inches
PLATE_TITLE_WIDTH_INCHES = 3.9
MAX_ROW_TICKS = 8
ROLE_MARKERS = frozendict({"negative": "o", "positive": "P", "day 0": "s", "masked": "X"})
WELL_COORDINATES = ("plate", "row", "column")

Z_PRIME_THRESHOLD = 0.5
MIN_PLOTTED_Z_PRIME = -1  # Z′ has no lower bound, and a failed plate would flatten the rest
MAX_LARGE_MARKERS = 100


def plot_plates(screen: xr.Dataset, plates: str | Sequence[str] | None = None) -> np.ndarray:
    """Plot maps of plates' raw values, with their controls and Z′.

    Parameters
    ----------
    plates
        The names of up to 48 plates. Default: the six worst.

    Returns
    -------
    ndarray of Axes

    Examples
    --------
    >>> screen.eadrm.plot_plates(["P1", "P2"])
    """
    quality = get_plate_quality(screen)
    if plates is None:
        selection = quality[:DEFAULT_PLATE_COUNT]
    else:
        selection = _select_plates(quality, [str(name) for name in np.ravel(plates)])
    wells = load_wells(screen, selection.index.to_numpy())
    shape = infer_plate_shape(wells)
    panels = style.create_panels(len(selection), 3 if len(selection) > 4 else 2, PLATE_PANEL_SIZE)
    handles: dict[str, Line2D] = {}
    for ax, (plate_index, plate) in zip(panels, selection.iterrows(), strict=True):
        title = style.truncate_to_width(plate["plates"], PLATE_TITLE_WIDTH_INCHES, style.PANEL_TITLE_FONT_SIZE, "bold")
        style.set_heading(ax, title, format_plate_quality(plate), style.PANEL_TITLE_FONT_SIZE)
        handles |= _draw_plate_map(ax, wells[wells["plate"] == plate_index], shape)
    if handles:
        panels[0].figure.legend(
            handles.values(), handles, loc="outside lower center", ncols=2, frameon=False, markerscale=1.5
        )
    return panels


def _select_plates(quality: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return the rows of `quality` for the plates called `names`, in that order."""
    indices = pd.Index(quality["plates"]).get_indexer(names)
    if (indices < 0).any():
        examples = ", ".join(quality["plates"][:3])
        raise InputError(f"There is no plate {names[indices.argmin()]!r}. The screen's plates include: {examples}.")
    if not 0 < len(names) <= MAX_PLATES_PER_FIGURE:
        raise InputError(
            f"A figure shows 1 to {MAX_PLATES_PER_FIGURE} plates, got {len(names):,}. Plot them in several figures."
        )
    return quality.iloc[indices]


def _draw_plate_map(ax: Axes, wells: pd.DataFrame, shape: tuple[int, int]) -> dict[str, Line2D]:
    """Draw one plate's `wells`, and return the legend handles of its controls and masked wells by label."""
    if wells.empty:
        style.draw_placeholder(ax, "The wells' positions are not known. Import the table with --well.")
        return {}
    rows, columns = (np.arange(1, size + 1) for size in shape)
    raw = wells.pivot_table("raw", "row", "column").reindex(index=rows, columns=columns)
    ax.set(aspect="equal", facecolor="#F3F3F3")
    style.add_colour_bar(ax, ax.pcolormesh(columns, rows, raw, cmap="viridis", edgecolors="white", lw=0.2), "raw value")
    tick_step = max(1, len(rows) // MAX_ROW_TICKS)
    ax.set_xticks(columns[::tick_step])
    ax.set_yticks(rows[::tick_step], list(map(format_row_label, rows[::tick_step])))
    ax.invert_yaxis()
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)

    properties: dict[str, Any] = {"ms": 80 / len(rows), "color": "white", "mec": style.TEXT_COLOUR, "mew": 0.5}
    handles = {}
    for role, role_wells in wells[wells["role"] != "sample"].groupby("role"):
        label = f"{role} {'well' if role == 'masked' else 'control'}"
        (handles[label],) = ax.plot(role_wells["column"], role_wells["row"], ROLE_MARKERS[role], **properties)
    return handles


def plot_z_prime(screen: xr.Dataset, *, ax: Axes | None = None) -> Axes:
    """Plot the Z′ of every plate in the order of the table, with the customary threshold of 0.5.

    Parameters
    ----------
    ax
        The axes to draw on. Default: those of a new figure.

    Returns
    -------
    Axes

    Examples
    --------
    >>> screen.eadrm.plot_z_prime()
    """
    all_z_primes = get_plate_quality(screen)["plate_z_prime"]
    z_prime = all_z_primes.dropna()
    ax = style.prepare_axes(ax)
    marker_size = 3 if len(z_prime) > MAX_LARGE_MARKERS else 6
    for mask, colour, marker in (
        (z_prime >= Z_PRIME_THRESHOLD, style.BLUE, "o"),
        (z_prime.between(MIN_PLOTTED_Z_PRIME, Z_PRIME_THRESHOLD, "left"), style.VERMILION, "o"),
        (z_prime < MIN_PLOTTED_Z_PRIME, style.VERMILION, "v"),
    ):
        values = z_prime[mask].clip(MIN_PLOTTED_Z_PRIME)
        ax.plot(values.index + 1, values, marker, color=colour, ms=marker_size, mew=0, alpha=0.8)
    ax.set(xlabel="plate", ylabel="Z′")
    ax.locator_params("x", integer=True)
    counts = {
        f"below {Z_PRIME_THRESHOLD}": (z_prime < Z_PRIME_THRESHOLD).sum(),
        f"drawn at {MIN_PLOTTED_Z_PRIME}": (z_prime < MIN_PLOTTED_Z_PRIME).sum(),
        "without Z′": len(all_z_primes) - len(z_prime),
    }
    notes = (f"{count:,} {description}" for description, count in counts.items() if count)
    style.set_heading(ax, "Plate quality", join_phrases(f"{len(all_z_primes):,} plates", *notes))
    if len(z_prime):
        ax.axhline(Z_PRIME_THRESHOLD, color=style.TEXT_COLOUR, linewidth=0.8, linestyle="--")
        ax.set_ylim(top=1)
    else:
        style.draw_placeholder(ax, "Z′ needs several negative and positive controls on a plate")
    return ax


def has_plates(screen: xr.Dataset) -> bool:
    """Return whether `screen` was imported with plates and their controls."""
    return "plate_z_prime" in screen.variables


def get_plate_quality(screen: xr.Dataset) -> pd.DataFrame:
    """Return a row for each plate, by plate index. Plates without usable controls come first, then ascending Z′."""
    if not has_plates(screen):
        raise InputError("The screen has no plates. Import it with its control wells: see --negative and --positive.")
    columns = {
        str(name): variable.to_numpy() for name, variable in screen.variables.items() if variable.dims == ("plates",)
    }
    return pd.DataFrame(columns).sort_values(["plate_usable", "plate_z_prime"])


def format_plate_quality(plate: pd.Series) -> str:
    """Format the Z′ in a row of `get_plate_quality`, or state why there is none."""
    if not plate["plate_usable"]:
        return "no usable controls"
    return "Z′ not known" if np.isnan(plate["plate_z_prime"]) else f"Z′ = {plate['plate_z_prime']:.2f}"


def load_wells(screen: xr.Dataset, plate_indices: IntArray) -> pd.DataFrame:
    """Return a row for each well with a known position on the plates at `plate_indices`.

    The columns are `plate`, `row`, `column`, `raw`, `role` and `curve`, the curve's flat index or −1 for a control.
    """
    wells = pd.concat([_load_sample_wells(screen, plate_indices), _load_control_wells(screen, plate_indices)])
    wells = wells.reset_index(drop=True)
    return wells[(wells["row"] > 0) & (wells["column"] > 0)].astype(dict.fromkeys(WELL_COORDINATES, int))


def _load_sample_wells(screen: xr.Dataset, plate_indices: IntArray) -> pd.DataFrame:
    curve_dims = Screen.from_dataset(screen).curve_dims
    point_dims = [dim for dim in screen["well_plate"].dims if dim not in curve_dims]
    is_on_plates = screen["well_plate"].isin(plate_indices).any(point_dims).transpose(*curve_dims)
    flat_indices = np.flatnonzero(is_on_plates)

    points = xr.Dataset({name: screen[f"well_{name}"].variable for name in WELL_COORDINATES})
    points["raw"] = screen["raw"].variable
    points["excluded"] = screen.variables.get(EXCLUSION_COUNT_VARIABLE, 0)
    if curve_dims:
        indices = np.unravel_index(flat_indices, is_on_plates.shape)
        points = points.isel({dim: xr.Variable("curve", index) for dim, index in zip(curve_dims, indices, strict=True)})
    else:
        points = points.expand_dims("curve").isel(curve=flat_indices)
    wells = points.compute().assign_coords(curve=flat_indices).to_dataframe().reset_index("curve")
    wells["role"] = np.where(wells.pop("excluded") > 0, "masked", "sample")
    return wells[wells["plate"].isin(plate_indices)]


def _load_control_wells(screen: xr.Dataset, plate_indices: IntArray) -> pd.DataFrame:
    wells = pd.DataFrame({name: screen[f"control_{name}"].to_numpy() for name in (*WELL_COORDINATES, "raw")})
    mask = wells["plate"].isin(plate_indices).to_numpy()
    roles = np.where(screen["control_is_positive"].to_numpy()[mask], "positive", "negative")
    if "control_is_day0" in screen.variables:
        roles = np.where(screen["control_is_day0"].to_numpy()[mask], "day 0", roles)
    if "control_weight" in screen.variables:
        roles = np.where(screen["control_weight"].to_numpy()[mask] > 0, roles, "masked")
    return wells[mask].assign(curve=-1, role=roles)


def infer_plate_shape(wells: pd.DataFrame) -> tuple[int, int]:
    """Return the row and column counts of the smallest standard plate that holds `wells`, or else their extent."""
    max_row, max_column = (int(wells[name].to_numpy().max(initial=1)) for name in ("row", "column"))
    fitting_shapes = (shape for shape in PLATE_SHAPES if max_row <= shape[0] and max_column <= shape[1])
    return next(fitting_shapes, (max_row, max_column))
