// The panel beside the tables: the plotted curves, the details of the one in focus, and its plate.
import { ChartView, createPath, formatMarkerPath, saveChart } from "./chart.js";
import { config, formatDose } from "./config.js";
import { clampResponse, createCurveChart, createSlideChart, hasRepeatedDoses } from "./curve_plot.js";
import {
  createElement,
  createLinkButton,
  createRange,
  formatCount,
  formatNumber,
  getElement,
  showTooltip,
} from "./dom.js";
import { ExclusionForm } from "./exclusions.js";
import { PlateMap } from "./overview_plots.js";
import { RouteLoader, runTask } from "./sources.js";
import { state } from "./state.js";
import { createNote } from "./table.js";

const MAX_FILE_STEM_LENGTH = 80;

/** Open or close the panel. Only on a phone can it be closed, as it then covers the page. */
export function setPanelOpen(isOpen) {
  getElement("panel").classList.toggle("open", isOpen);
}

/** Plot the curve at `row`, with the map of `plate` if that is given. */
export function showCurve(row, plate = "") {
  setPanelOpen(true);
  getElement("panel").scrollTop = 0;
  return state.update({ curve: row, map: plate });
}

/** Return the labels of `curve` as [title, text]. A packed label has several titles, and a field for each. */
function listLabels({ labels }) {
  return config.labelTitles.flatMap((titles, index) => {
    const fields = titles.length > 1 ? labels[index].split(config.fieldSeparator) : [labels[index]];
    return titles.map((title, field) => [title, fields[field]]);
  });
}

/** The card of the plotted curves. `answer` is that of the route "curves", if any curve is plotted. */
export class CurveCard {
  answer;
  focusRow;
  #pointIndex; // of the ringed point of the curve in focus
  #exclusionForm = config.canExclude && new ExclusionForm(() => this.#closePoint());
  #loader = new RouteLoader("curves", (answer) => {
    this.answer = answer;
    this.#pointIndex = undefined;
    if (this.#exclusionForm) this.#exclusionForm.hide();
  });
  #view = new ChartView(getElement("curve-plot"), {
    createChart: (width) => this.#curve && this.#createChart(width),
    findItem: (chart, position) => chart.findNearestPoint(...this.#getPointCoordinates(chart), position),
    describeItem: (index) => this.#describePoint(index),
    selectItem: (index) => this.#selectPoint(index),
  });

  constructor() {
    getElement("show-means").addEventListener("change", ({ target }) =>
      state.update({ means: target.checked ? 1 : "" }),
    );
    getElement("show-replicates").addEventListener("change", ({ target }) =>
      state.update({ alone: target.checked ? "" : 1 }),
    );
    getElement("curve-plot").addEventListener("keydown", (event) => this.#curve && this.#handleKey(event));
    for (const button of document.querySelectorAll("[data-save]")) {
      button.addEventListener("click", () => runTask(() => this.#savePlot(button.dataset.save)));
    }
  }

  /** Plot the curves at `rows`, and describe that at `focusRow`. */
  async load(rows, focusRow) {
    this.focusRow = focusRow;
    await this.#loader.load(rows.length ? { rows, focus: focusRow } : undefined);
    if (focusRow === this.focusRow) this.#render();
  }

  get #curve() {
    return this.answer?.curves.find(({ row }) => row === this.focusRow);
  }

  get #plotContent() {
    const { curves, replicates } = this.answer;
    return {
      curves,
      replicates: state.get("alone") ? [] : replicates,
      showMeans: Boolean(state.get("means")) && hasRepeatedDoses(curves),
    };
  }

  #render() {
    const curve = this.#curve;
    getElement("no-curve").hidden = Boolean(curve);
    getElement("curve-content").hidden = !curve;
    getElement("curve-name").textContent = curve?.name ?? "";
    this.#view.draw();
    if (!curve) return;

    const { curves, replicates, replicateCount, exclusions } = this.answer;
    getElement("curve-headline").textContent = curve.headline;
    getElement("curve-details").textContent = curve.details;
    getElement("curve-notes").replaceChildren(
      ...curve.notes.flatMap((note) => [createNote(note, { tabindex: 0 }), " "]),
    );
    getElement("curve-exclusions").replaceChildren(
      ...exclusions.map((text) => createElement("li", {}, `Exclusion ${text}`)),
    );
    const createLabelEntry = ([title, text]) =>
      text ? [createElement("dt", {}, title), createElement("dd", {}, text)] : [];
    getElement("curve-labels").replaceChildren(...listLabels(curve).flatMap(createLabelEntry));
    getElement("show-means").checked = Boolean(state.get("means"));
    getElement("show-means").parentElement.hidden = !hasRepeatedDoses(curves);
    getElement("show-replicates").checked = !state.get("alone");
    getElement("show-replicates").parentElement.hidden = getElement("replicates").hidden = !replicateCount;
    getElement("replicate-count").textContent =
      (replicateCount > replicates.length ? `${replicates.length} of ` : "") + formatCount(replicateCount, "replicate");
    const createReplicateEntry = ({ row, replicateName, hitCall }) => [
      createLinkButton(replicateName, () => showCurve(row)),
      createElement("span", {}, hitCall),
    ];
    getElement("replicate-list").replaceChildren(...replicates.flatMap(createReplicateEntry));
  }

  #createChart(width) {
    const chart = createCurveChart(this.#plotContent, width);
    if (this.#pointIndex !== undefined) {
      const [x, y] = this.#getPointCoordinates(chart).map((values) => values[this.#pointIndex]);
      const style = { class: "point-ring", stroke: config.colours.accent, "stroke-width": 2 };
      chart.svg.append(createPath(formatMarkerPath("o", chart.x(x), chart.y(y), 9), style));
    }
    return chart;
  }

  #getPointCoordinates(chart) {
    const { logDose = [], response = [] } = this.#curve?.points ?? {};
    return [
      logDose.map((value) => value ?? chart.zeroDosePosition),
      response.map((value) => clampResponse(chart, value)),
    ];
  }

  #describePoint(index) {
    const { logDose, response, plate, well } = this.#curve.points;
    const plateName = this.answer.plates.find((summary) => summary.index === plate?.[index])?.name;
    const measurement = `${formatNumber(response[index])} at ${formatDose(logDose[index] === null ? 0 : 10 ** logDose[index])}`;
    return [measurement, plateName && `plate ${plateName}`, well?.[index] && `well ${well[index]}`]
      .filter(Boolean)
      .join(", ");
  }

  #ringPoint(index) {
    this.#pointIndex = index;
    this.#view.draw();
  }

  #selectPoint(index) {
    if (!this.#exclusionForm) return;
    this.#ringPoint(index);
    this.#exclusionForm.show(this.#curve, index, this.#describePoint(index), this.answer.status);
  }

  #closePoint() {
    this.#ringPoint(undefined);
    getElement("curve-plot").focus({ preventScroll: true });
  }

  /** The left and right arrow keys step through the points in order of dose, and Enter selects one. */
  #handleKey(event) {
    if (event.key === "Enter" && this.#pointIndex !== undefined) this.#selectPoint(this.#pointIndex);
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const [xValues] = this.#getPointCoordinates(this.#view.chart);
    if (!step || event.altKey || !xValues.length) return;
    event.preventDefault();
    const order = createRange(xValues.length).sort((a, b) => xValues[a] - xValues[b]);
    const position = order.indexOf(this.#pointIndex);
    this.#ringPoint(order.at(position < 0 ? Math.min(step, 0) : (position + step) % order.length));
    const { right, bottom } = this.#view.chart.svg.querySelector(".point-ring").getBoundingClientRect();
    showTooltip(this.#describePoint(this.#pointIndex), right, bottom);
  }

  #savePlot(format) {
    const isOverlay = this.answer.curves.length > 1;
    const title = isOverlay ? document.title : this.#curve.name;
    const subtitle = isOverlay
      ? ""
      : [this.#curve.headline, ...this.#curve.notes.filter((note) => !this.#curve.headline.includes(note))].join(" · ");
    const fileStem = title.replace(/[^\p{L}\p{N}.-]+/gu, "_").slice(0, MAX_FILE_STEM_LENGTH);
    return saveChart(createSlideChart(this.#plotContent, title, subtitle), fileStem, format);
  }
}

/** The card of one plate. `onListCurves(index)` is called to list the plate's curves. */
export class PlateCard {
  plate;
  #map = new PlateMap(getElement("plate-plot"), (row) => showCurve(row, this.plate.index));
  #loader = new RouteLoader("plate", (plate) => (this.plate = plate));

  constructor(onListCurves) {
    getElement("list-plate-curves").addEventListener("click", () => onListCurves(this.plate.index));
  }

  /** Load the plate at `index`, if any. */
  load(index) {
    return this.#loader.load(index === undefined ? undefined : { index });
  }

  /** Show the loaded plate with the wells of `plottedRows`, and link to the `curvePlates` of the curve in focus. */
  render(plottedRows, curvePlates) {
    const { plate } = this;
    getElement("plate-card").hidden = !plate;
    if (!plate) return;
    const missingMapReason = plate.isMapOmitted
      ? "its map is not in this report"
      : "the wells’ positions are not known";
    getElement("plate-name").textContent = `Plate ${plate.name}`;
    getElement("plate-details").textContent = [
      plate.quality,
      plate.excluded && `excluded: ${plate.excluded}`,
      !plate.map && missingMapReason,
    ]
      .filter(Boolean)
      .join(" · ");
    getElement("list-plate-curves").textContent = `List its ${formatCount(plate.curveCount, "curve")}`;
    const links = curvePlates.flatMap(({ index, name }) => [
      " ",
      createLinkButton(name, () => state.update({ map: index })),
    ]);
    const linkList = getElement("curve-plates");
    const text = curvePlates.length > 1 ? ["This curve’s plates:", ...links] : [];
    // Replacing equal links would take the focus from the one that was just used.
    if (linkList.textContent !== text.map((node) => node.textContent ?? node).join(""))
      linkList.replaceChildren(...text);
    this.#map.show(plate.map, plottedRows);
  }
}
