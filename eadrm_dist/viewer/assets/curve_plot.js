// The plot of one curve with its replicates, or of several curves overlaid. It evaluates no model: every line arrives
// as samples from `curve_data.py`.
import {
  Chart,
  computeLeftMargin,
  computeLinearTicks,
  computeLogTicks,
  createPath,
  createText,
  formatLinePath,
  formatMarkerPath,
  layOutLegend,
  wrapText,
} from "./chart.js";
import { config, selectDoseUnit } from "./config.js";
import { createRange, createSvgElement, formatCount, formatNumber } from "./dom.js";

// Fractions of the range of log dose.
const DOSE_PADDING = 0.05;
const ZERO_DOSE_OFFSET = 0.22;
const OFF_SCALE_INSET = 7; // pixels from the edge of the plot area
const PLOT_ASPECT_RATIO = 0.68;
const SLIDE = { width: 960, height: 540, fontSize: 16, titleFontSize: 21, legendWidth: 270, minLegendFontSize: 8 };
const NO_BREAK_SPACE = "\u00a0";
const OVERLAY_MARKERS = ["o", "s", "^", "D"];
const ESTIMATE_LABELS = { bell: "estimate, up to the peak", hump: "estimate, without the hump" };
const CURVE_STYLES = {
  replicate: { stroke: config.colours.replicate, "stroke-width": 1.2, opacity: 0.55 },
  bestFit: { stroke: config.colours.muted, "stroke-width": 1.5, "stroke-dasharray": "2 3" },
  level: { stroke: config.colours.muted, "stroke-dasharray": "9 5", opacity: 0.8 },
  ec50: { stroke: config.colours.accent, "stroke-width": 1.5, "stroke-dasharray": "5 4" },
  ec50Interval: { stroke: config.colours.accent, "stroke-width": 6 },
};

/** Return the domain of log dose that holds `curves`, and where dose zero lies, if any of them has it. */
function layOutDoseAxis(curves) {
  const measuredCurves = curves.filter(({ points }) => points.index.length);
  const limits = (measuredCurves.length ? measuredCurves : curves).flatMap(({ logDoseRange }) => logDoseRange);
  const minimum = Math.min(...limits);
  const maximum = Math.max(...limits);
  const span = Math.max(maximum - minimum, 1);
  const padding = DOSE_PADDING * span;
  const zero = curves.some(({ points }) => points.logDose.includes(null))
    ? minimum - ZERO_DOSE_OFFSET * span
    : undefined;
  return {
    zero,
    padding,
    logDomain: [minimum - padding, maximum + padding],
    domain: [(zero ?? minimum) - padding, maximum + padding],
  };
}

/** Return the [log dose, response] of the `points` of one `kind`: "included", "masked" or "outlier". */
function selectPoints({ logDose, response, masked, outlier }, kind) {
  const getKind = (index) => (masked[index] ? "masked" : outlier[index] ? "outlier" : "included");
  return logDose.map((value, index) => [value, response[index]]).filter((_, index) => getKind(index) === kind);
}

/** Return `response`, or a value just inside the nearer end of the y axis of `chart` if it is off the scale. */
export function clampResponse(chart, response) {
  const [low, high] = chart.y.domain;
  if (response > high) return chart.y.invert(chart.top + OFF_SCALE_INSET);
  return response < low ? chart.y.invert(chart.bottom - OFF_SCALE_INSET) : response;
}

/** Return the mean and the sample SD of the included `points` at each dose. */
function summariseDoses(points) {
  return [...Map.groupBy(selectPoints(points, "included"), ([logDose]) => logDose)].map(([logDose, group]) => {
    const responses = group.map(([, response]) => response);
    const mean = responses.reduce((sum, response) => sum + response) / responses.length;
    const sumOfSquares = responses.reduce((sum, response) => sum + (response - mean) ** 2, 0);
    return { logDose, mean, sd: Math.sqrt(sumOfSquares / (responses.length - 1)) };
  });
}

/** Whether any of `curves` has several points at one dose. */
export function hasRepeatedDoses(curves) {
  return curves.some(({ points }) => summariseDoses(points).some(({ sd }) => !Number.isNaN(sd)));
}

/** The layers of a curve plot. Each has a `name`, a `draw(chart)` function, and a legend entry if it has a `label`. */
class CurveLayers {
  layers = [];

  constructor(doseAxis, showMeans) {
    this.doseAxis = doseAxis;
    this.showMeans = showMeans;
  }

  /** Return the [log dose, response] vertices of the quantised line `samples`, as one segment or, with dose zero, two. */
  #decodeLine({ logDoseRange: [minimum, maximum], responseLimits: [low, high], points }, samples) {
    const [atZero, ...responses] = samples.map((sample) => low + ((high - low) * (sample ?? NaN)) / config.lineSteps);
    const segment = responses.map((response, index) => [
      minimum + ((maximum - minimum) * index) / (responses.length - 1),
      response,
    ]);
    const { zero, padding } = this.doseAxis;
    return points.logDose.includes(null)
      ? [
          segment,
          [
            [zero - padding, atZero],
            [zero + padding, atZero],
          ],
        ]
      : [segment];
  }

  #addPath(name, label, style, getSegments, createSymbol = (x, y) => createPath(`M${x - 10} ${y}h20`, style)) {
    const toPixels = (chart, segment) => segment.map(([x, y]) => [chart.x(x), chart.y(y)]);
    const draw = (chart) =>
      createPath(
        getSegments(chart)
          .map((segment) => formatLinePath(toPixels(chart, segment)))
          .join(""),
        style,
      );
    this.layers.push({ name, label, draw, createSymbol });
  }

  addLines(name, label, style, curves, key) {
    const segments = curves.filter((curve) => curve[key]).flatMap((curve) => this.#decodeLine(curve, curve[key]));
    if (segments.length) this.#addPath(name, label, style, () => segments);
  }

  addBand(curve, label, colour) {
    if (!curve.bandLow || !curve.bandHigh) return;
    const style = { fill: colour, opacity: 0.16 };
    const upperSegments = this.#decodeLine(curve, curve.bandHigh);
    const outlines = this.#decodeLine(curve, curve.bandLow).map((lower, index) => [
      ...lower,
      ...upperSegments[index].toReversed(),
    ]);
    this.#addPath(
      "band",
      label,
      style,
      () => outlines,
      (x, y) => createPath(`M${x - 10} ${y - 5}h20v10h-20Z`, style),
    );
  }

  addLevels({ levels, responseLimits: [low, high] }) {
    const visibleLevels = Object.entries(levels).filter(([, level]) => low < level && level < high);
    const getSegments = (chart) => visibleLevels.map(([, level]) => chart.x.domain.map((x) => [x, level]));
    if (visibleLevels.length)
      this.#addPath("levels", visibleLevels.map(([name]) => name).join(", "), CURVE_STYLES.level, getSegments);
  }

  addEc50({ relation, ec50Point: [logDose, response], ec50Interval }, intervalLabel) {
    const getBottom = (chart, offset) => chart.y.invert(chart.bottom - offset);
    if (relation === "=") {
      this.#addPath("ec50", "EC50", CURVE_STYLES.ec50, (chart) => [
        [
          [logDose, getBottom(chart, 0)],
          [logDose, response],
        ],
      ]);
    } else if (relation) {
      const label = `EC50 ${relation === ">" ? "above" : "below"} the doses`;
      this.#addMarkers("ec50-limit", label, relation, 5, { fill: config.colours.accent }, (chart) => [
        [logDose, getBottom(chart, 12)],
      ]);
    }
    if (ec50Interval.includes(null)) return;
    const getSegments = (chart) => [ec50Interval.map((x) => [x, getBottom(chart, 3)])];
    this.#addPath("ec50-interval", intervalLabel, CURVE_STYLES.ec50Interval, getSegments);
  }

  #addMarkers(name, label, shape, radius, style, getPositions) {
    const createSymbol = (x, y) => createPath(formatMarkerPath(shape, x, y, radius), style);
    const draw = (chart) =>
      getPositions(chart).map(([x, y]) =>
        createSymbol(chart.x(x ?? this.doseAxis.zero), chart.y(clampResponse(chart, y))),
      );
    this.layers.push({ name, label, draw, createSymbol });
  }

  /** Add the included points of `curve`, or their means with error bars. */
  addPoints(name, label, { points }, shape, radius, style) {
    let positions = selectPoints(points, "included");
    if (this.showMeans) {
      const summaries = summariseDoses(points);
      positions = summaries.map(({ logDose, mean }) => [logDose, mean]);
      const createErrorBar = (chart, { logDose, mean, sd }) => {
        const x = chart.x(logDose ?? this.doseAxis.zero);
        const d = `M${x - 3} ${chart.y(mean - sd)}h6m-3 0V${chart.y(mean + sd)}m-3 0h6`;
        return createPath(d, { stroke: style.fill, opacity: style.opacity });
      };
      const draw = (chart) => summaries.filter(({ sd }) => sd >= 0).map((summary) => createErrorBar(chart, summary));
      this.layers.push({ name: "error-bars", draw });
    }
    if (positions.length) this.#addMarkers(name, label, shape, radius, style, () => positions);
  }

  /** Add the masked points of `curve` as crosses, and its outliers as open markers. */
  addIgnoredPoints({ points }, shape, colour) {
    const masked = selectPoints(points, "masked");
    const outliers = selectPoints(points, "outlier");
    if (masked.length)
      this.#addMarkers("masked-points", "excluded", "x", 4.5, { stroke: colour, "stroke-width": 1.8 }, () => masked);
    if (outliers.length) {
      const style = { fill: "white", stroke: colour, "stroke-width": 1.3 };
      this.#addMarkers("outliers", "outlier, left out", shape, 3.8, style, () => outliers);
    }
  }

  /** Label the furthest point of `curves` beyond each end of the y axis with its response. */
  addOffScaleLabels(curves) {
    const positions = curves.flatMap(({ points }) =>
      ["masked", "outlier"].flatMap((kind) => selectPoints(points, kind)),
    );
    positions.sort(([, a], [, b]) => a - b);
    const createLabel = (chart, [logDose, response], arrow) => {
      const x = chart.x(logDose ?? this.doseAxis.zero);
      const isLeftHalf = x < (chart.left + chart.right) / 2;
      const y = chart.y(clampResponse(chart, response));
      const attributes = { dy: "0.35em", "text-anchor": isLeftHalf ? "start" : "end" };
      return createText(
        `${arrow} ${formatNumber(response)}`,
        x + (isLeftHalf ? 1 : -1) * OFF_SCALE_INSET,
        y,
        attributes,
      );
    };
    const [lowest, highest] = [positions[0], positions.at(-1)];
    const draw = (chart) => [
      lowest[1] < chart.y.domain[0] && createLabel(chart, lowest, "↓"),
      highest[1] > chart.y.domain[1] && createLabel(chart, highest, "↑"),
    ];
    if (positions.length) this.layers.push({ name: "off-scale", draw });
  }

  /** Add one curve in full detail, over its `replicates`. */
  addSingleCurve(curve, replicates) {
    const { colours, confidence } = config;
    const colour = curve.active ? colours.hit : colours.muted;
    const percent = `${Number((100 * confidence).toPrecision(6))}%`;
    this.addLevels(curve);
    this.addLines(
      "replicate-lines",
      formatCount(replicates.length, "replicate"),
      CURVE_STYLES.replicate,
      replicates,
      "estimate",
    );
    for (const replicate of replicates) {
      this.addPoints("replicate-points", "", replicate, "o", 2.2, { fill: colours.replicate, opacity: 0.45 });
    }
    this.addEc50(curve, `${percent} limits of the EC50`);
    this.addLines("best-fit", "best fit to these points alone", CURVE_STYLES.bestFit, [curve], "bestFit");
    this.addBand(curve, `${percent} band`, colour);
    const estimateLabel = ESTIMATE_LABELS[curve.detour] ?? "estimate";
    this.addLines("estimate", estimateLabel, { stroke: colour, "stroke-width": 2.5 }, [curve], "estimate");
    this.addIgnoredPoints(curve, "o", colours.text);
    this.addPoints("points", this.showMeans ? "mean ± SD" : "measured", curve, "o", 3.8, {
      fill: colours.text,
      opacity: 0.8,
    });
  }

  /** Add each of `curves` in its own colour and marker. */
  addOverlay(curves) {
    const { palette } = config;
    curves.forEach((curve, index) => {
      const colour = palette[index % palette.length];
      const shape = OVERLAY_MARKERS[index % OVERLAY_MARKERS.length];
      const style = {
        stroke: colour,
        "stroke-width": 2,
        "stroke-dasharray": index < palette.length ? undefined : "6 3",
      };
      const isAmbiguous = curves.some((other) => other !== curve && other.name === curve.name);
      const label = `${curve.name}${isAmbiguous ? ` · ${curve.replicateName}` : ""}: ${curve.hitCall.replaceAll(" ", NO_BREAK_SPACE)}`;
      const createSymbol = (x, y) => [
        createPath(`M${x - 10} ${y}h20`, style),
        createPath(formatMarkerPath(shape, x, y, 3.2), { fill: colour }),
      ];
      this.addLines("estimate", "", style, [curve], "estimate");
      this.addIgnoredPoints(curve, shape, colour);
      this.addPoints("points", "", curve, shape, 3.2, { fill: colour, opacity: 0.8 });
      this.layers.push({ name: "key", label, createSymbol, draw: () => [] });
    });
    if (this.showMeans)
      this.#addPath(
        "key",
        "mean ± SD",
        {},
        () => [],
        (x, y) => createPath(`M${x - 3} ${y - 6}h6m-3 0v12m-3 0h6`, { stroke: config.colours.text }),
      );
  }
}

/** Collect the axes, layers and legend entries of the plot of `curves`, with `replicates` if there is only one. */
function buildCurveFigure({ curves, replicates, showMeans }) {
  const allCurves = [...curves, ...replicates];
  const doseAxis = layOutDoseAxis(allCurves);
  const builder = new CurveLayers(doseAxis, showMeans);
  if (curves.length === 1) builder.addSingleCurve(curves[0], replicates);
  else builder.addOverlay(curves);
  builder.addOffScaleLabels(curves);
  const errorBars = showMeans ? curves.flatMap(({ points }) => summariseDoses(points)).filter(({ sd }) => sd > 0) : [];
  const limits = [
    ...allCurves.flatMap(({ responseLimits }) => responseLimits),
    ...errorBars.flatMap(({ mean, sd }) => [mean - sd, mean + sd]),
  ];
  const entries = builder.layers.filter(({ label }) => label);
  // In an overlay, the keys of the curves come first, and each kind of ignored point is listed once.
  const { keys = [], others = [] } = Object.groupBy(entries, ({ name }) => (name === "key" ? "keys" : "others"));
  const overlayEntries = [...keys, ...new Map(others.map((entry) => [entry.label, entry])).values()];
  return {
    doseAxis,
    yDomain: [Math.min(...limits), Math.max(...limits)],
    layers: builder.layers,
    legendEntries: curves.length === 1 ? entries.toReversed() : overlayEntries, // the top layer first
  };
}

function drawCurveFigure({ doseAxis, yDomain, layers }, { width, height, margin, fontSize }) {
  const yTicks = computeLinearTicks(yDomain, 7);
  const left = computeLeftMargin(yTicks, fontSize);
  const chart = new Chart({
    name: "curve",
    width,
    height,
    margin: { ...margin, left },
    xDomain: doseAxis.domain,
    yDomain,
    fontSize,
  });
  chart.area.append(...layers.map(({ name, draw }) => createSvgElement("g", { class: name }, draw(chart))));

  // The unit is that of a dose one decade above the centre, so that the axis has few leading zeros and few digits.
  const [symbol, factor] = selectDoseUnit(10 ** ((doseAxis.logDomain[0] + doseAxis.logDomain[1]) / 2 + 1));
  const xTicks = computeLogTicks(doseAxis.logDomain, (chart.right - chart.left) / (4.5 * chart.fontSize), factor);
  const hasZero = doseAxis.zero !== undefined;
  chart.drawXAxis(hasZero ? [[doseAxis.zero, "0"], ...xTicks] : xTicks, config.doseLabels[symbol]);
  chart.drawYAxis(yTicks, config.responseLabel);
  if (hasZero) {
    const x = chart.x((doseAxis.zero + doseAxis.padding + doseAxis.logDomain[0]) / 2);
    chart.svg.append(
      createPath(`M${x - 3} ${chart.bottom}h6`, { stroke: "white", "stroke-width": 3 }),
      createPath(`M${x - 5} ${chart.bottom + 5}l4 -10m2 10l4 -10`, { stroke: config.colours.text }),
    );
  }
  return Object.assign(chart, { zeroDosePosition: doseAxis.zero });
}

/** Create the chart of `content` for a panel of `width`, with the legend below it. */
export function createCurveChart(content, width) {
  const figure = buildCurveFigure(content);
  const legend = layOutLegend(figure.legendEntries, width, undefined, content.curves.length > 1);
  const plotHeight = Math.round(PLOT_ASPECT_RATIO * width);
  const margin = { top: 8, right: 12, bottom: 46 + legend.height };
  const chart = drawCurveFigure(figure, { width, height: plotHeight + legend.height, margin });
  legend.group.setAttribute("transform", `translate(0 ${plotHeight})`);
  chart.svg.append(legend.group);
  return chart;
}

/** Create the chart of `content` in the shape of a slide, under a `title` and `subtitle`, with the legend beside it. */
export function createSlideChart(content, title, subtitle) {
  const { width, height, fontSize, titleFontSize, legendWidth, minLegendFontSize } = SLIDE;
  const figure = buildCurveFigure(content);
  let top = 10;
  const headings = [
    [title, titleFontSize, "bold"],
    [subtitle, fontSize, "normal"],
  ].flatMap(([text, size, weight]) =>
    wrapText(text, width - 2 * fontSize, size, weight)
      .filter(Boolean)
      .map((line) => createText(line, fontSize, (top += 1.35 * size), { "font-size": size, "font-weight": weight })),
  );
  top += 1.5 * fontSize;
  let legendFontSize = fontSize;
  let legend;
  do {
    legend = layOutLegend(figure.legendEntries, legendWidth - fontSize, --legendFontSize, true);
  } while (top + legend.height > height && legendFontSize > minLegendFontSize);
  const chart = drawCurveFigure(figure, {
    width,
    height,
    fontSize,
    margin: { top, right: legendWidth + fontSize, bottom: 4 * fontSize },
  });
  legend.group.setAttribute("transform", `translate(${width - legendWidth} ${top})`);
  legend.group.setAttribute("font-size", legendFontSize);
  chart.svg.append(...headings, legend.group);
  return chart;
}
