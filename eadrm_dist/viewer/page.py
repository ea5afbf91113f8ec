"""Rendering of the HTML page, with its style sheet, script and initial data inline."""

import dataclasses
import gzip
import json
import re
import secrets
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files

lazy import jinja2

from eadrm_dist.analysis.hits import has_pending_curves
from eadrm_dist.core.output_files import CREATOR_SIGNATURE
from eadrm_dist.core.packed_labels import FIELD_SEPARATOR, PACKED_LABELS_VARIABLE, get_packed_label_attributes
from eadrm_dist.core.schema import get_fit_settings
from eadrm_dist.plots import style, text_formatting
from eadrm_dist.plots.plates import Z_PRIME_THRESHOLD
from eadrm_dist.settings import Settings
from eadrm_dist.store.stored_priors import get_priors_or_empty
from eadrm_dist.tables.formats import HEADING_ATTRIBUTE
from eadrm_dist.viewer.curve_data import LINE_STEPS, MAX_OVERLAID_CURVES, MAX_REPLICATES
from eadrm_dist.viewer.encoding import Json
from eadrm_dist.viewer.plot_data import SCATTER_SPECS, serialise_heat_map, serialise_scatter_plot
from eadrm_dist.viewer.screen_index import ScreenIndex
from eadrm_dist.viewer.table_query import OPTIONAL_PUNCTUATION, WORD_DELIMITER, QueryableTable
from eadrm_dist.viewer.tables import (
    EXCLUDED_NOTE,
    NOTE_DESCRIPTIONS,
    WARNING_BANNERS,
    build_curve_table,
    build_plate_table,
)

MAX_LABEL_SUGGESTIONS = 2_000
MAX_DESCRIBED_GROUPS = 20
GZIP_LEVEL = 1  # the higher levels take several times as long, and save little

# The JavaScript modules in `assets`, each after those that it imports.
SCRIPT_MODULES = (
    "dom",
    "config",
    "sources",
    "state",
    "chart",
    "curve_plot",
    "overview_plots",
    "table",
    "filters",
    "exclusions",
    "panel",
    "main",
)
MODULE_SYNTAX = re.compile(r"^import [^;]*;\n|^export ", re.MULTILINE)


@dataclass
class ScreenPage:
    """The page of one screen, and the tables that answer its queries."""

    index: ScreenIndex
    title: str

    @cached_property
    def curve_table(self) -> QueryableTable:
        """The table that has a row for each curve."""
        return build_curve_table(self.index)

    @cached_property
    def plate_table(self) -> QueryableTable | None:
        """The table that has a row for each plate, if the screen has plates."""
        return build_plate_table(self.index)

    def render_html(self, excerpt: Json | None = None, status: Json | None = None, read_only_reason: str = "") -> str:
        """Return the page's HTML.

        Parameters
        ----------
        excerpt
            The data of a report's curves. Without it, the page sends its queries to its server.
        status
            The state of the viewer's store, as `ViewerSession.get_status` gives it.
        read_only_reason
            Why a viewer cannot exclude points, if it cannot.
        """
        index = self.index
        settings = get_fit_settings(index.fitted)
        can_exclude = status is not None and not read_only_reason
        config = self._build_config() | {"excerpt": excerpt, "status": status, "canExclude": can_exclude}
        config_json = json.dumps(config, separators=(",", ":"), allow_nan=False, check_circular=False)
        return _load_template().render(
            title=self.title,
            generator=CREATOR_SIGNATURE,
            index=index,
            summary=index.summary,
            curve_table=self.curve_table,
            plate_table=self.plate_table,
            config=config,
            can_exclude=can_exclude,
            read_only_reason=read_only_reason,
            is_unfinished=has_pending_curves(index.fitted),
            banners=[
                (predicate, text, count)
                for predicate, text in WARNING_BANNERS.items()
                if (count := int(self.curve_table.predicates[predicate]().sum()))
            ],
            excluded_note=EXCLUDED_NOTE,
            excluded_count=int(index.results["excluded_count"].sum()),
            max_label_suggestions=MAX_LABEL_SUGGESTIONS,
            z_prime_threshold=Z_PRIME_THRESHOLD,
            prior_descriptions=_describe_priors(index),
            setting_rows=_describe_settings(settings),
            nonce=secrets.token_urlsafe(16),
            script=_bundle_script(),
            packed_config=b64encode(gzip.compress(config_json.encode(), GZIP_LEVEL)).decode(),
        )

    def _build_config(self) -> Json:
        """Collect the constants and the whole-screen plots that the script needs."""
        index = self.index
        dose = index.fitted["dose"]
        # The dose's `long_name` may contain the stored unit.
        unitless_dose = dose.drop_attrs(deep=False)
        packed_titles = [
            attributes.get(HEADING_ATTRIBUTE, name)
            for name, attributes in get_packed_label_attributes(index.fitted).items()
        ]
        return {
            "curveCount": index.curve_count,
            "maxReplicates": MAX_REPLICATES,
            "maxOverlaidCurves": MAX_OVERLAID_CURVES,
            "lineSteps": LINE_STEPS,
            "confidence": get_fit_settings(index.fitted).confidence,
            "wordDelimiter": WORD_DELIMITER,
            "optionalPunctuation": OPTIONAL_PUNCTUATION,
            "palette": style.PALETTE,
            "colours": {
                "text": style.TEXT_COLOUR,
                "hit": style.BLUE,
                "muted": style.GREY,
                "accent": style.VERMILION,
                "replicate": style.GREEN,
            },
            "doseLabels": {
                symbol: style.format_axis_label(
                    dose if symbol == index.dose_units.stored else unitless_dose.assign_attrs(units=symbol)
                )
                for symbol in (index.dose_units.stored, *index.dose_units.factors)
            },
            "doseUnit": index.dose_units.stored,
            "doseUnitFactors": list(index.dose_units.factors.items()),
            "responseLabel": style.format_axis_label(index.fitted["response"]),
            "labelTitles": [
                packed_titles if name == PACKED_LABELS_VARIABLE else [label.title]
                for name, label in index.labels.by_name.items()
            ],
            "fieldSeparator": FIELD_SEPARATOR,
            "noteDescriptions": dict(NOTE_DESCRIPTIONS),
            "scatterPlots": [serialise_scatter_plot(index, spec) for spec in SCATTER_SPECS.values()],
            "heatMap": serialise_heat_map(index),
        }


def _bundle_script() -> str:
    """Join the modules into one, as an offline file cannot import others. Their top-level names must be unique."""
    assets = files("eadrm_dist.viewer") / "assets"
    return "\n".join(MODULE_SYNTAX.sub("", (assets / f"{name}.js").read_text()) for name in SCRIPT_MODULES)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("eadrm_dist.viewer", "assets"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "format_integer": "{:,}".format,
        "format_identifier": text_formatting.format_identifier,
        "format_count": text_formatting.format_count,
    }
    return environment.get_template("page.html")


def _describe_priors(index: ScreenIndex) -> list[str]:
    priors = list(get_priors_or_empty(index.fitted).items())[:MAX_DESCRIBED_GROUPS]
    return [(f"{group}. " if group else "") + prior.describe() for group, prior in priors]


def _describe_settings(settings: Settings) -> list[Json]:
    defaults = Settings()
    return [
        {
            "name": field.name,
            "value": _format_setting(getattr(settings, field.name)),
            "description": field.metadata["meaning"],
            "is_default": getattr(settings, field.name) == getattr(defaults, field.name),
        }
        for field in dataclasses.fields(settings)
    ]


def _format_setting(value: object) -> str:
    match value:
        case Mapping():
            return "; ".join(f"{name} = {_format_setting(item)}" for name, item in value.items()) or "none"
        case tuple():
            return ", ".join(map(_format_setting, value)) or "none"
        case None:
            return "none"
    return str(value)
