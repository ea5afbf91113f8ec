// SVG charts: scales, axes, markers, legends, colour maps, pointer handling and export. All styling is in attributes,
// so that a saved chart looks the same in any program.
import { config } from "./config.js";
import {
  createElement,
  createRange,
  createSvgElement,
  formatNumber,
  hideTooltip,
  saveFile,
  showTooltip,
} from "./dom.js";

const FONT_FAMILY = "Helvetica, Arial, sans-serif";
const DEFAULT_FONT_SIZE = 12;
const TICK_LENGTH = 5;
const HIT_RADIUS = 14;
const MIN_DRAG_DISTANCE = 6;
const LEGEND_SYMBOL_WIDTH = 26;
const COLOUR_BAR_WIDTH = 10;
const PNG_SCALE = 2;
const COLOUR_MAP = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
]; // stops of viridis
export const EMPTY_CELL_COLOUR = "#f3f3f3";
export const COLOUR_BAR_MARGIN = 84;

// The vertices of each marker, for a radius of 1. The names are those of matplotlib.
const MARKER_VERTICES = {
  s: [
    [-0.9, -0.9],
    [0.9, -0.9],
    [0.9, 0.9],
    [-0.9, 0.9],
  ],
  D: [
    [0, -1.3],
    [1.3, 0],
    [0, 1.3],
    [-1.3, 0],
  ],
  "^": [
    [0, -1.3],
    [1.2, 0.9],
    [-1.2, 0.9],
  ],
  ">": [
    [1.3, 0],
    [-0.9, 1.2],
    [-0.9, -1.2],
  ],
  "<": [
    [-1.3, 0],
    [0.9, 1.2],
    [0.9, -1.2],
  ],
};

const textMeasurer = createElement("canvas").getContext("2d");
const roundPixel = (value) => Math.round(value * 10) / 10;

export function measureText(text, fontSize = DEFAULT_FONT_SIZE, fontWeight = "normal") {
  textMeasurer.font = `${fontWeight} ${fontSize}px ${FONT_FAMILY}`;
  return textMeasurer.measureText(text).width;
}

/** Break `text` into lines no wider than `maxWidth`, at spaces where possible. */
export function wrapText(text, maxWidth, fontSize, fontWeight) {
  const fits = (line) => measureText(line.trimEnd(), fontSize, fontWeight) <= maxWidth;
  const pieces = text.split(/(?<= )/).flatMap((word) => (fits(word) ? [word] : [...word]));
  const lines = [""];
  for (const piece of pieces) {
    if (fits(lines.at(-1) + piece)) lines[lines.length - 1] += piece;
    else lines.push(piece);
  }
  return lines;
}

/** Return the linear map from `domain` to `range`, with its inverse as `invert`. */
export function createScale(domain, range) {
  const interpolate =
    ([from, to], [start, end]) =>
    (value) =>
      start + ((value - from) / (to - from)) * (end - start);
  return Object.assign(interpolate(domain, range), { domain, invert: interpolate(range, domain) });
}

/** Return at most about `maxCount` round ticks within `domain`, as [value, label]. */
export function computeLinearTicks([minimum, maximum], maxCount) {
  const minStep = (maximum - minimum) / Math.max(maxCount, 2);
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * ([1, 2, 5].find((multiple) => multiple * magnitude >= minStep) ?? 10);
  const first = Math.ceil(minimum / step);
  const values = createRange(Math.floor(maximum / step) - first + 1).map((index) => (first + index) * step);
  return values.map((value) => [value, formatNumber(value, 12)]);
}

/** Return ticks for a `domain` of log10 values, labelled in multiples of `unit`. Minor ticks have no label. */
export function computeLogTicks([minimum, maximum], maxCount, unit = 1) {
  const decades = createRange(Math.ceil(maximum) - Math.floor(minimum) + 1).map((index) => Math.floor(minimum) + index);
  const listValues = (multiples) =>
    decades
      .flatMap((decade) => multiples.map((multiple) => decade + Math.log10(multiple)))
      .filter((value) => minimum <= value && value <= maximum);
  const majorValues = [[1], [1, 3], [1, 2, 5]].map(listValues).find((values) => values.length >= 3);
  if (!majorValues) {
    const ticks = computeLinearTicks([10 ** minimum / unit, 10 ** maximum / unit], Math.min(maxCount, 5));
    return ticks.map(([value, label]) => [Math.log10(value * unit), label]);
  }
  const stride = Math.ceil(majorValues.length / Math.max(maxCount, 2));
  const minorValues = listValues(decades.length <= 10 ? [1, 2, 3, 4, 5, 6, 7, 8, 9] : [1]);
  return [
    ...minorValues.map((value) => [value]),
    ...majorValues.filter((_, index) => index % stride === 0).map((value) => [value, formatNumber(10 ** value / unit)]),
  ];
}

/** Return the path data of the marker `shape`. "x" and "+" need a stroke; the others are closed. */
export function formatMarkerPath(shape, centreX, centreY, radius) {
  const [x, y] = [centreX, centreY].map(roundPixel);
  const diameter = 2 * radius;
  if (shape === "x")
    return `M${x - radius} ${y - radius}l${diameter} ${diameter}m0 ${-diameter}l${-diameter} ${diameter}`;
  if (shape === "+") return `M${x - radius} ${y}h${diameter}M${x} ${y - radius}v${diameter}`;
  if (shape === "o")
    return `M${x - radius} ${y}a${radius} ${radius} 0 1 0 ${diameter} 0a${radius} ${radius} 0 1 0 ${-diameter} 0`;
  return `${formatLinePath(MARKER_VERTICES[shape].map(([dx, dy]) => [x + radius * dx, y + radius * dy]))}Z`;
}

/** Return the path data of a line through those `vertices` that are finite. */
export function formatLinePath(vertices) {
  const finiteVertices = vertices.filter((vertex) => vertex.every(Number.isFinite));
  return finiteVertices.map((vertex, index) => `${index ? "L" : "M"}${vertex.map(roundPixel).join(" ")}`).join("");
}

export const createPath = (d, attributes) => createSvgElement("path", { d, fill: "none", ...attributes });

/** Create a text element. Control characters become spaces, as XML forbids them. */
export function createText(text, x, y, attributes = {}) {
  return createSvgElement("text", { x: roundPixel(x), y: roundPixel(y), ...attributes }, text.replace(/\p{Cc}/gu, " "));
}

/** Return the RGB colour of `value` within the colour `limits`. */
export function getColour(value, [low, high]) {
  const position = Math.min(Math.max((value - low) / (high - low) || 0, 0), 1) * (COLOUR_MAP.length - 1);
  const index = Math.min(Math.floor(position), COLOUR_MAP.length - 2);
  return COLOUR_MAP[index].map((start, channel) =>
    Math.round(start + (position - index) * (COLOUR_MAP[index + 1][channel] - start)),
  );
}

/** Return a PNG data URL whose pixel at each flat index has the RGBA colour `getPixel(index)`. */
export function createBitmap(rowCount, columnCount, getPixel) {
  const image = new ImageData(columnCount, rowCount);
  for (let index = 0; index < rowCount * columnCount; index++) image.data.set(getPixel(index), 4 * index);
  const canvas = createElement("canvas", { width: columnCount, height: rowCount });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas.toDataURL();
}

/** An SVG with a rectangular plot area. `x` and `y` map data to pixels; children of `area` are clipped to it. */
export class Chart {
  constructor({ name, width, height, margin, xDomain, yDomain, fontSize = DEFAULT_FONT_SIZE }) {
    this.fontSize = fontSize;
    this.left = margin.left;
    this.top = margin.top;
    this.right = width - margin.right;
    this.bottom = height - margin.bottom;
    this.x = createScale(xDomain, [this.left, this.right]);
    this.y = createScale(yDomain, [this.bottom, this.top]);
    this.area = createSvgElement("g", { "clip-path": `url(#${name}-clip)` });
    this.svg = createSvgElement(
      "svg",
      {
        viewBox: `0 0 ${width} ${height}`,
        width,
        height,
        "font-family": FONT_FAMILY,
        "font-size": fontSize,
        fill: config.colours.text,
      },
      createSvgElement("clipPath", { id: `${name}-clip` }, this.createRectangle(xDomain, yDomain)),
      createSvgElement("rect", { width, height, fill: "white" }),
      this.area,
    );
  }

  /** Create the element `tag` that covers the data ranges `xRange` and `yRange`. */
  createRectangle(xRange, yRange, attributes = {}, tag = "rect") {
    const [left, right] = xRange.map(this.x).sort((a, b) => a - b);
    const [top, bottom] = yRange.map(this.y).sort((a, b) => a - b);
    return createSvgElement(tag, { x: left, y: top, width: right - left, height: bottom - top, ...attributes });
  }

  drawBitmap(href, xRange, yRange) {
    const attributes = { href, preserveAspectRatio: "none", style: "image-rendering: pixelated" };
    this.area.append(this.createRectangle(xRange, yRange, attributes, "image"));
  }

  /** Draw the x axis, with `ticks` as [value, label]. Its title lies `titleOffset` pixels below the plot area. */
  drawXAxis(ticks, title, { hasLine = true, isRotated = false, titleOffset = 3.1 * this.fontSize } = {}) {
    const labelY = this.bottom + TICK_LENGTH + (isRotated ? 0 : this.fontSize);
    const createLabel = ([value, label]) => {
      const x = this.x(value);
      const rotation = { "text-anchor": "end", dy: "0.35em", transform: `rotate(-90 ${x} ${labelY})` };
      return label && createText(label, x, labelY, isRotated ? rotation : {});
    };
    const tickMarks = ticks.map(
      ([value, label]) => `M${roundPixel(this.x(value))} ${this.bottom}v${TICK_LENGTH / (label ? 1 : 2)}`,
    );
    this.#appendAxis("x-axis", "middle", hasLine && `M${this.left} ${this.bottom}H${this.right}${tickMarks.join("")}`, [
      ticks.map(createLabel),
      createText(title, (this.left + this.right) / 2, this.bottom + titleOffset),
    ]);
  }

  /** Draw the y axis, with `ticks` as [value, label]. */
  drawYAxis(ticks, title, { hasLine = true } = {}) {
    const tickMarks = ticks.map(([value]) => `M${this.left} ${roundPixel(this.y(value))}h${-TICK_LENGTH}`);
    const titlePosition = [1.1 * this.fontSize, (this.top + this.bottom) / 2];
    this.#appendAxis("y-axis", "end", hasLine && `M${this.left} ${this.top}V${this.bottom}${tickMarks.join("")}`, [
      ticks.map(([value, label]) => createText(label, this.left - TICK_LENGTH - 3, this.y(value), { dy: "0.35em" })),
      createText(title, ...titlePosition, {
        "text-anchor": "middle",
        transform: `rotate(-90 ${titlePosition.join(" ")})`,
      }),
    ]);
  }

  #appendAxis(name, anchor, linePath, texts) {
    const line = linePath && createPath(linePath, { stroke: config.colours.text });
    this.svg.append(createSvgElement("g", { class: name, "text-anchor": anchor }, line, texts));
  }

  /** Draw the colour map over `limits` to the right of the plot area, within `COLOUR_BAR_MARGIN`. */
  drawColourBar(limits, title) {
    const stepCount = 64;
    const left = this.right + 8;
    const href = createBitmap(stepCount, 1, (index) => [...getColour(-index, [1 - stepCount, 0]), 255]);
    const scale = createScale(limits, [this.bottom, this.top]);
    const ticks = limits[0] < limits[1] ? computeLinearTicks(limits, 5) : [];
    const titlePosition = [this.right + COLOUR_BAR_MARGIN - 4, (this.top + this.bottom) / 2];
    const frame = { x: left, y: this.top, width: COLOUR_BAR_WIDTH, height: this.bottom - this.top };
    this.svg.append(
      createSvgElement("image", { href, preserveAspectRatio: "none", ...frame }),
      ...ticks.map(([value, label]) => createText(label, left + COLOUR_BAR_WIDTH + 3, scale(value), { dy: "0.35em" })),
      createText(title, ...titlePosition, {
        "text-anchor": "middle",
        transform: `rotate(-90 ${titlePosition.join(" ")})`,
      }),
    );
  }

  /** Return the position of a pointer `event` in the chart's pixels. */
  getPointerPosition({ clientX, clientY }) {
    const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(this.svg.getScreenCTM().inverse());
    return [x, y];
  }

  /** Return the index of the data point (`xValues`, `yValues`) nearest to the pixel position, if any is within reach. */
  findNearestPoint(xValues, yValues, [pixelX, pixelY]) {
    let nearestIndex;
    let minDistance = HIT_RADIUS;
    xValues.forEach((x, index) => {
      const distance = Math.hypot(this.x(x) - pixelX, this.y(yValues[index]) - pixelY);
      if (distance >= minDistance) return;
      nearestIndex = index;
      minDistance = distance;
    });
    return nearestIndex;
  }
}

/** Return the left margin that a y axis with `ticks` and a title needs. */
export function computeLeftMargin(ticks, fontSize = DEFAULT_FONT_SIZE) {
  return Math.ceil(Math.max(0, ...ticks.map(([, label]) => measureText(label, fontSize))) + 2.7 * fontSize);
}

/** Lay out `entries` in rows of `maxWidth`. Each has a `label`, and `createSymbol(x, y)` for its key. */
export function layOutLegend(entries, maxWidth, fontSize = DEFAULT_FONT_SIZE, isColumn = false) {
  const lineHeight = 1.4 * fontSize;
  const group = createSvgElement("g", { class: "legend" });
  let x = 0;
  let y = 0;
  let rowHeight = 0;
  for (const { label, createSymbol } of entries) {
    const lines = wrapText(label, maxWidth - LEGEND_SYMBOL_WIDTH, fontSize);
    const width = LEGEND_SYMBOL_WIDTH + Math.max(...lines.map((line) => measureText(line, fontSize)));
    if (isColumn || x + width > maxWidth) {
      x = 0;
      y += rowHeight;
      rowHeight = 0;
    }
    const centreY = y + lineHeight / 2;
    const texts = lines.map((line, index) =>
      createText(line, x + LEGEND_SYMBOL_WIDTH, centreY + index * lineHeight, { dy: "0.35em" }),
    );
    group.append(createSvgElement("g", {}, createSymbol(x + LEGEND_SYMBOL_WIDTH / 2 - 2, centreY), texts));
    x += width + fontSize;
    rowHeight = Math.max(rowHeight, lines.length * lineHeight);
  }
  return { group, height: Math.ceil(y + rowHeight) };
}

/**
 * Keeps a chart drawn at the width of its `container`, and handles the pointer.
 *
 * `createChart(width)` returns the chart, or nothing. `findItem(chart, position)` returns the item at a pixel position;
 * the tooltip (`describeItem`) and the click (`selectItem`) both use it, so they always agree. `zoom(domain)` receives
 * the ranges of a dragged box.
 */
export class ChartView {
  chart;
  canZoom = false;
  #container;
  #callbacks;
  #width;
  #pressPosition;
  #zoomBox = createSvgElement("path", { fill: "#0072b222", stroke: config.colours.hit });

  constructor(container, callbacks) {
    this.#container = container;
    this.#callbacks = callbacks;
    // Drawing changes the container's height, which an observer's own callback must not do.
    new ResizeObserver(() => requestAnimationFrame(() => container.clientWidth !== this.#width && this.draw())).observe(
      container,
    );
    for (const [type, handler] of Object.entries({
      pointerdown: this.#handlePress,
      pointermove: this.#handleMove,
      pointerup: this.#handleRelease,
      pointercancel: this.#endDrag,
    })) {
      container.addEventListener(type, (event) => this.chart && handler.call(this, event));
    }
  }

  draw() {
    this.#width = this.#container.clientWidth;
    this.chart = this.#width ? this.#callbacks.createChart(this.#width) : undefined;
    this.#container.replaceChildren(this.chart?.svg ?? "");
  }

  #handlePress(event) {
    if (event.button) return;
    this.#pressPosition = this.chart.getPointerPosition(event);
    if (this.canZoom) this.#container.setPointerCapture(event.pointerId);
  }

  #handleMove(event) {
    const position = this.chart.getPointerPosition(event);
    if (this.canZoom && this.#pressPosition) {
      const [[left, top], [right, bottom]] = [this.#pressPosition, position];
      this.#zoomBox.setAttribute("d", `M${left} ${top}H${right}V${bottom}H${left}Z`);
      this.chart.area.append(this.#zoomBox);
    }
    const item = event.pointerType === "touch" ? undefined : this.#callbacks.findItem(this.chart, position);
    this.#container.classList.toggle("over-item", item !== undefined);
    if (item === undefined) hideTooltip();
    else showTooltip(this.#callbacks.describeItem(item), event.clientX, event.clientY);
  }

  // A "click" event would have its position rounded to whole pixels.
  #handleRelease(event) {
    const start = this.#pressPosition;
    this.#endDrag();
    if (!start) return;
    const end = this.chart.getPointerPosition(event);
    const isDragged = [0, 1].map((axis) => Math.abs(end[axis] - start[axis]) >= MIN_DRAG_DISTANCE);
    if (!isDragged.some(Boolean)) {
      const item = this.#callbacks.findItem(this.chart, start);
      if (item !== undefined) this.#callbacks.selectItem(item);
    } else if (this.canZoom && isDragged.every(Boolean)) {
      const scales = [this.chart.x, this.chart.y];
      this.#callbacks.zoom(
        scales.map((scale, axis) => [start[axis], end[axis]].map(scale.invert).sort((a, b) => a - b)),
      );
    }
  }

  #endDrag() {
    this.#pressPosition = undefined;
    this.#zoomBox.remove();
  }
}

/** Save `chart` as `fileStem` in the `format` "svg" or "png". */
export async function saveChart(chart, fileStem, format) {
  const blob = new Blob([new XMLSerializer().serializeToString(chart.svg)], { type: "image/svg+xml" });
  if (format === "svg") return saveFile(blob, `${fileStem}.svg`);
  const image = createElement("img", { src: URL.createObjectURL(blob) });
  await image.decode();
  const canvas = new OffscreenCanvas(PNG_SCALE * image.width, PNG_SCALE * image.height);
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  return saveFile(await canvas.convertToBlob(), `${fileStem}.png`);
}
