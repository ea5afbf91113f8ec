// The plots of many curves: the scatter plots, the heat map and the plate map.
import {
  COLOUR_BAR_MARGIN,
  Chart,
  ChartView,
  EMPTY_CELL_COLOUR,
  computeLeftMargin,
  computeLinearTicks,
  computeLogTicks,
  createBitmap,
  createPath,
  formatMarkerPath,
  getColour,
  layOutLegend,
  measureText,
} from "./chart.js";
import { config } from "./config.js";
import { createRange, createSvgElement, decodeBase64, formatInteger, formatNumber, getElement } from "./dom.js";
import { RouteLoader, runTask } from "./sources.js";

const SCATTER_HEIGHT = 300;
const MAX_LARGE_MARKERS = 300;
const DENSITY_GREY = 138;
const DENSITY_OPACITY = 1 / 3; // so that the markers stand out
const HEAT_MAP_LABEL_HEIGHT = 12;
const MAX_HEAT_MAP_HEIGHT = 480;
const MAX_HEAT_MAP_LABEL_LENGTH = 20;
const MAX_PLATE_ROW_LABELS = 8;
const WELL_MARKERS = {
  negative: { shape: "o", label: "negative control" },
  positive: { shape: "+", label: "positive control" },
  "day 0": { shape: "D", label: "day 0" },
  masked: { shape: "x", label: "excluded" },
};

/** A chart view in the element `name`, with the controls beside it that zoom within `fullDomain`. */
class ZoomableView extends ChartView {
  constructor(name, fullDomain, callbacks, onZoom = () => {}) {
    const [checkbox, resetButton] = getElement(`${name}-zoom`).querySelectorAll("input, button");
    const setDomain = (domain) => {
      const clamp = (axis) => (value) => Math.min(Math.max(value, fullDomain[axis][0]), fullDomain[axis][1]);
      const clamped = domain.map((range, axis) => range.map(clamp(axis)));
      if (!clamped.every(([minimum, maximum]) => maximum - minimum > 1e-9 * Math.abs(maximum))) return;
      this.domain = clamped;
      resetButton.disabled = domain === fullDomain;
      this.draw();
      runTask(onZoom);
    };
    super(getElement(name), { ...callbacks, zoom: setDomain });
    this.domain = fullDomain;
    resetButton.addEventListener("click", () => setDomain(fullDomain));
    const updateZoomMode = () => (this.canZoom = getElement(name).classList.toggle("zoomable", checkbox.checked));
    checkbox.addEventListener("change", updateZoomMode);
    checkbox.checked = matchMedia("(pointer: fine)").matches; // a finger scrolls the page by default
    updateZoomMode();
  }
}

/** Markers for the curves that pass the filters, over the density of the whole screen. */
export class ScatterPlot {
  #spec;
  #view;
  #query;
  #densityBitmap;
  #markers = { x: [], y: [] };
  #highlighted = { x: [], y: [] };
  #highlightLayer = createSvgElement("g", { class: "highlights" });
  #loader = new RouteLoader("markers", (markers) => {
    this.#markers = markers;
    this.#view.draw();
  });

  constructor(spec, onSelectRow) {
    this.name = spec.name;
    this.#spec = spec;
    const opacities = decodeBase64(spec.density);
    const getPixel = (index) => [DENSITY_GREY, DENSITY_GREY, DENSITY_GREY, DENSITY_OPACITY * opacities[index]];
    this.#densityBitmap = createBitmap(...spec.densityShape, getPixel);
    const callbacks = {
      createChart: (width) => this.#createChart(width),
      findItem: (chart, position) => chart.findNearestPoint(this.#markers.x, this.#markers.y, position),
      describeItem: (index) => this.#markers.name[index],
      selectItem: (index) => onSelectRow(this.#markers.row[index]),
    };
    this.#view = new ZoomableView(spec.name, spec.domain, callbacks, () => this.load(this.#query));
  }

  load(query) {
    this.#query = query;
    return this.#loader.load({ plot: this.name, query, domain: this.#view.domain });
  }

  /** Draw a ring round each of `markers`. */
  highlight(markers = { x: [], y: [] }) {
    this.#highlighted = markers;
    if (this.#view.chart) this.#drawHighlights(this.#view.chart);
  }

  #drawHighlights(chart) {
    const { x, y } = this.#highlighted;
    const style = { stroke: config.colours.accent, "stroke-width": 2.5 };
    const indices = createRange(x.length).filter((index) => x[index] !== null && y[index] !== null);
    this.#highlightLayer.replaceChildren(
      ...indices.map((index) => createPath(formatMarkerPath("o", chart.x(x[index]), chart.y(y[index]), 7), style)),
    );
  }

  #createChart(width) {
    const { name, axisLabels, categories, domain, isLogX } = this.#spec;
    const [xDomain, yDomain] = this.#view.domain;
    const legendEntries = categories
      .filter(({ count }) => count)
      .map(({ name, colour, marker, count }) => ({
        label: `${name} (${formatInteger(count)})`,
        createSymbol: (x, y) => createPath(formatMarkerPath(marker, x + 4, y, 4), { fill: colour }),
      }));
    const legend = layOutLegend(legendEntries, width);
    const yTicks = computeLinearTicks(yDomain, 6);
    const margin = { top: legend.height + 6, right: 14, bottom: 42, left: computeLeftMargin(yTicks) };
    const chart = new Chart({ name, width, height: SCATTER_HEIGHT, margin, xDomain, yDomain });
    chart.drawBitmap(this.#densityBitmap, ...domain);
    chart.area.append(
      createSvgElement("g", { class: "markers" }, this.#createMarkerPaths(chart)),
      this.#highlightLayer,
    );
    this.#drawHighlights(chart);
    chart.drawXAxis(
      (isLogX ? computeLogTicks : computeLinearTicks)(xDomain, (chart.right - chart.left) / 50),
      axisLabels[0],
    );
    chart.drawYAxis(yTicks, axisLabels[1]);
    chart.svg.append(legend.group);
    return chart;
  }

  /** Create one path for each category and opacity, as thousands of elements would slow the page. */
  #createMarkerPaths(chart) {
    const { x, y, category, opacity } = this.#markers;
    const isSparse = x.length < MAX_LARGE_MARKERS;
    const getOpacity = (index) => opacity?.[index] ?? (isSparse ? 0.8 : 0.6);
    const groups = Map.groupBy(createRange(x.length), (index) => category[index] + getOpacity(index) / 2);
    return [...groups]
      .sort(([a], [b]) => a - b)
      .map(([, indices]) => {
        const { colour, marker } = this.#spec.categories[category[indices[0]]];
        const d = indices
          .map((index) => formatMarkerPath(marker, chart.x(x[index]), chart.y(y[index]), isSparse ? 4 : 2))
          .join("");
        return createPath(d, { fill: colour, opacity: getOpacity(indices[0]) });
      });
  }
}

/** Return the [row, column] of the unit cell at a pixel position, if it lies in the plot area. */
function findCell(chart, [x, y]) {
  const isInside = chart.left <= x && x < chart.right && chart.top <= y && y < chart.bottom;
  return isInside ? [Math.floor(chart.y.invert(y)), Math.floor(chart.x.invert(x))] : undefined;
}

/** Draw the heat map `spec`. A click passes the cell's labels, as [name, value], to `onSelectLabels`. */
export function createHeatMap({ title, axes, colourLimits, means: encodedMeans }, onSelectLabels) {
  const means = new Float32Array(decodeBase64(encodedMeans).buffer);
  const [rowCount, columnCount] = axes.map(({ values }) => values.length);
  const getPixel = (index) =>
    Number.isNaN(means[index]) ? [0, 0, 0, 0] : [...getColour(means[index], colourLimits), 255];
  const bitmap = createBitmap(rowCount, columnCount, getPixel);
  const plotHeight = Math.min(120 + HEAT_MAP_LABEL_HEIGHT * rowCount, MAX_HEAT_MAP_HEIGHT);

  /** Label the values within `domain`, or none if their labels do not fit in `length` pixels. */
  function computeTicks({ values }, [start, end], length) {
    const truncate = (text) =>
      text.length > MAX_HEAT_MAP_LABEL_LENGTH ? `${text.slice(0, MAX_HEAT_MAP_LABEL_LENGTH - 1)}…` : text;
    const ticks = values
      .map((text, index) => [index + 0.5, truncate(text)])
      .filter(([value]) => start <= value && value <= end);
    return (end - start) * HEAT_MAP_LABEL_HEIGHT <= length ? ticks : [];
  }

  function createChart(width) {
    const [xDomain, yDomain] = view.domain;
    const yTicks = computeTicks(axes[0], yDomain, plotHeight);
    const left = computeLeftMargin(yTicks);
    const xTicks = computeTicks(axes[1], xDomain, width - left - COLOUR_BAR_MARGIN);
    const titleOffset = Math.max(0, ...xTicks.map(([, label]) => measureText(label))) + 22;
    const margin = { top: 8, right: COLOUR_BAR_MARGIN, bottom: titleOffset + 6, left };
    const height = Math.ceil(plotHeight + margin.top + margin.bottom);
    const chart = new Chart({ name: "heat-map", width, height, margin, xDomain, yDomain: yDomain.toReversed() });
    chart.area.append(chart.createRectangle(xDomain, yDomain, { fill: EMPTY_CELL_COLOUR }));
    chart.drawBitmap(bitmap, [0, columnCount], [0, rowCount]);
    chart.drawXAxis(xTicks, axes[1].title, { hasLine: false, isRotated: true, titleOffset });
    chart.drawYAxis(yTicks, axes[0].title, { hasLine: false });
    chart.drawColourBar(colourLimits, title);
    return chart;
  }

  function describeItem(cell) {
    const mean = means[cell[0] * columnCount + cell[1]];
    const name = axes.map(({ values }, axis) => values[cell[axis]]).join(" · ");
    return `${name}: ${Number.isNaN(mean) ? "no result" : `${title} ${formatNumber(mean, 2)}`}`;
  }

  const selectItem = (cell) => onSelectLabels(axes.map(({ name, values }, axis) => [name, values[cell[axis]]]));
  const view = new ZoomableView(
    "heat-map",
    [
      [0, columnCount],
      [0, rowCount],
    ],
    { createChart, findItem: findCell, describeItem, selectItem },
  );
  view.draw();
}

/** The raw values of a plate's wells, with its controls, its excluded wells and the wells of the plotted curves. */
export class PlateMap {
  #map;
  #outlinedRows = [];
  #view;

  constructor(container, onSelectRow) {
    this.#view = new ChartView(container, {
      createChart: (width) => this.#map && this.#createChart(width),
      findItem: (chart, position) => this.#findWell(findCell(chart, position)),
      describeItem: (well) => {
        const { row, column, role, raw } = this.#map.wells;
        const name = this.#map.rowNames[row[well] - 1] + String(column[well]).padStart(2, "0");
        return `${name}, ${WELL_MARKERS[role[well]]?.label ?? role[well]}: ${formatNumber(raw[well], 6)}`;
      },
      selectItem: (well) => this.#map.wells.curve[well] >= 0 && onSelectRow(this.#map.wells.curve[well]),
    });
  }

  show(map, outlinedRows) {
    this.#map = map;
    this.#outlinedRows = outlinedRows;
    this.#view.draw();
  }

  #findWell(cell) {
    const { row, column } = this.#map.wells;
    return cell && createRange(row.length).find((well) => row[well] === cell[0] && column[well] === cell[1]);
  }

  #createChart(width) {
    const { rowNames, columnCount, wells } = this.#map;
    const allWells = createRange(wells.row.length);
    const outlineStyle = { stroke: config.colours.accent, "stroke-width": 1.5 };
    const getMarkerStyle = (shape, colour) =>
      "x+".includes(shape) ? { stroke: colour, "stroke-width": 1.2 } : { fill: colour };
    const markedRoles = Object.keys(WELL_MARKERS).filter((role) => wells.role.includes(role));
    const legend = layOutLegend(
      [
        ...markedRoles
          .map((role) => WELL_MARKERS[role])
          .map(({ shape, label }) => ({
            label,
            createSymbol: (x, y) =>
              createPath(formatMarkerPath(shape, x + 4, y, 3.5), getMarkerStyle(shape, config.colours.text)),
          })),
        {
          label: "plotted curve",
          createSymbol: (x, y) => createPath(formatMarkerPath("s", x + 4, y, 5), outlineStyle),
        },
      ],
      width,
    );
    const margin = { top: 6, right: COLOUR_BAR_MARGIN, bottom: 24 + legend.height, left: 28 };
    const wellSize = (width - margin.left - margin.right) / columnCount;
    const height = Math.ceil(wellSize * rowNames.length + margin.top + margin.bottom);
    const xDomain = [1, columnCount + 1];
    const yDomain = [rowNames.length + 1, 1];
    const chart = new Chart({ name: "plate", width, height, margin, xDomain, yDomain });
    const limits = [Math.min(...wells.raw), Math.max(...wells.raw)];
    const createWell = (well, style) =>
      chart.createRectangle(
        [wells.column[well], wells.column[well] + 1],
        [wells.row[well], wells.row[well] + 1],
        style,
      );
    const createRoleMarkers = (role) => {
      const { shape } = WELL_MARKERS[role];
      const radius = wellSize * (shape === "o" ? 0.2 : 0.32);
      const formatPath = (well) =>
        formatMarkerPath(shape, chart.x(wells.column[well] + 0.5), chart.y(wells.row[well] + 0.5), radius);
      const d = allWells
        .filter((well) => wells.role[well] === role)
        .map(formatPath)
        .join("");
      // The dark edge keeps a white marker visible on a bright well.
      return [
        createPath(d, { stroke: "#0008", "stroke-width": 2.2 }),
        createPath(d, { "data-role": role, ...getMarkerStyle(shape, "white") }),
      ];
    };
    const wellElements = allWells.map((well) =>
      createWell(well, { fill: `rgb(${getColour(wells.raw[well], limits)})` }),
    );
    const outlinedWells = allWells.filter((well) => this.#outlinedRows.includes(wells.curve[well]));
    chart.area.append(
      chart.createRectangle(xDomain, yDomain, { fill: EMPTY_CELL_COLOUR }),
      createSvgElement("g", { class: "wells", "shape-rendering": "crispEdges" }, wellElements),
      createSvgElement("g", {}, markedRoles.map(createRoleMarkers)),
      createSvgElement(
        "g",
        { class: "outlines", fill: "none", ...outlineStyle },
        outlinedWells.map((well) => createWell(well)),
      ),
    );
    const stride = Math.ceil(rowNames.length / MAX_PLATE_ROW_LABELS);
    const listTicks = (labels) =>
      labels.map((label, index) => [index + 1.5, label]).filter((_, index) => index % stride === 0);
    chart.drawXAxis(listTicks(createRange(columnCount).map((index) => String(index + 1))), "", { hasLine: false });
    chart.drawYAxis(listTicks(rowNames), "", { hasLine: false });
    chart.drawColourBar(limits, "raw value");
    legend.group.setAttribute("transform", `translate(0 ${height - legend.height})`);
    chart.svg.append(legend.group);
    return chart;
  }
}
