// Connects the page's parts. Every action changes the state, and `renderPage` then shows that state.
//
// Besides the filters and each table's order and page, the state has `chosen` (the ticked rows), `curve` (the row that
// was clicked), `map` (the plate that was clicked), `means` and `alone` (a curve without its replicates).
import { config } from "./config.js";
import { enableDescriptionTooltips, formatCount, getElement } from "./dom.js";
import { followStoreStatus, reloadResults } from "./exclusions.js";
import { CurveFilters, bindForm, fillForm } from "./filters.js";
import { ScatterPlot, createHeatMap } from "./overview_plots.js";
import { CurveCard, PlateCard, setPanelOpen, showCurve } from "./panel.js";
import { runTask, source } from "./sources.js";
import { state } from "./state.js";
import { TableView } from "./table.js";

const hasPlates = Boolean(getElement("plates"));
const filters = new CurveFilters();
const curveTable = new TableView({
  name: "curves",
  prefix: "",
  noun: "curve",
  onActivate: activateCurveRow,
  onToggle: toggleChosenRow,
});
const curveCard = new CurveCard();
const plateTable =
  hasPlates && new TableView({ name: "plates", prefix: "plates.", noun: "plate", onActivate: showPlate });
const plateCard = hasPlates && new PlateCard((plate) => listCurves({ plate }));
const plateForm = hasPlates && getElement("plates").querySelector("form");
const scatterPlots = config.scatterPlots
  .filter(({ emptyMessage }) => !emptyMessage)
  .map((spec) => new ScatterPlot(spec, showCurve));
let renderCount = 0;

function activateCurveRow(row, isPreview) {
  if (isPreview) state.update({ curve: row, map: "" }, "curve");
  else showCurve(row);
}

function toggleChosenRow(row) {
  const chosenRows = state.getIntegers("chosen");
  const isChosen = chosenRows.includes(row);
  state.update({
    chosen: isChosen ? chosenRows.filter((other) => other !== row) : [...chosenRows, row],
    curve: "",
    map: "",
  });
}

/** Show the plate at `index`, with one of its curves unless the curve in focus is on it. */
function showPlate(index, isPreview) {
  return runTask(async () => {
    await plateCard.load(index);
    if (plateCard.plate?.index !== index) return;
    const { rows } = plateCard.plate;
    const curve = rows.includes(curveCard.focusRow) ? curveCard.focusRow : (rows[0] ?? curveCard.focusRow);
    await state.update({ map: index, curve: curve ?? "" }, isPreview ? "map" : undefined);
    if (!isPreview) setPanelOpen(true);
    getElement("panel").scrollTop = getElement("plate-card").offsetTop;
  });
}

/** Replace all filters by the state parameters `changes`, and scroll to the table. */
function listCurves(changes) {
  setPanelOpen(false);
  getElement("curves").scrollIntoView();
  return filters.replace(changes);
}

function downloadRows(query) {
  return runTask(async () => {
    await source.download({ ...query, ...curveTable.sortOrder });
    await reloadResults(); // a download may have refitted the store
  });
}

/** Return the rows to plot: the chosen ones and the clicked one, or else the table's first. The last is in focus. */
function getPlottedRows() {
  const chosenRows = state.getIntegers("chosen");
  const [focusRow = chosenRows.at(-1) ?? curveTable.rows[0]] = state.getIntegers("curve");
  if (focusRow === undefined) return { rows: [], focusRow };
  const rows = [...new Set([...chosenRows, focusRow])];
  const otherRows = rows.filter((row) => row !== focusRow);
  const omittedRows = otherRows.slice(config.maxOverlaidCurves - 1);
  return { rows: rows.filter((row) => !omittedRows.includes(row)), focusRow };
}

function renderChosenBar(chosenRows) {
  const limitNote =
    chosenRows.length > config.maxOverlaidCurves ? `, of which ${config.maxOverlaidCurves} are plotted` : "";
  getElement("chosen-bar").hidden = !chosenRows.length;
  getElement("chosen-count").textContent = `${formatCount(chosenRows.length, "curve")} chosen${limitNote}`;
}

/** Show the plotted curves and their plate. It stops if `isOutdated()` becomes true while it waits. */
async function renderPanel(isOutdated) {
  const chosenRows = state.getIntegers("chosen");
  const { rows, focusRow } = getPlottedRows();
  curveTable.markRows(focusRow, chosenRows);
  renderChosenBar(chosenRows);
  await curveCard.load(rows, focusRow);
  if (isOutdated()) return;
  for (const plot of scatterPlots) plot.highlight(curveCard.answer?.markers[plot.name]);
  if (!hasPlates) return;

  const curvePlates = curveCard.answer?.plates ?? [];
  const listedPlate = curvePlates.find(({ index }) => index === state.getIntegers("plate")[0]);
  const [plate = (listedPlate ?? curvePlates[0])?.index] = state.getIntegers("map");
  await plateCard.load(plate);
  if (isOutdated()) return;
  plateCard.render(rows, curvePlates);
  plateTable.markRows(plate);
}

async function renderPage() {
  const renderNumber = ++renderCount;
  const isOutdated = () => renderNumber !== renderCount;
  getElement("alert").hidden = true;
  if (hasPlates) fillForm(plateForm);
  const filtersRendered = filters.render();
  const { query } = filters;
  await Promise.all([
    filtersRendered,
    curveTable.load(query),
    hasPlates && plateTable.load({ search: state.get("plates.search") }),
  ]);
  if (isOutdated()) return;
  // The server answers in order, so the curve is requested before the markers.
  await Promise.all([renderPanel(isOutdated), ...scatterPlots.map((plot) => plot.load(query))]);
}

enableDescriptionTooltips();
if (hasPlates) bindForm(plateForm, { "plates.page": "" });
if (config.heatMap) {
  createHeatMap(config.heatMap, async (labels) => {
    await listCurves(Object.fromEntries(labels.map(([name, value]) => [`label.${name}`, value])));
    setPanelOpen(curveTable.rows.length > 0);
  });
}
for (const button of document.querySelectorAll("[data-lists]")) {
  button.addEventListener("click", () => listCurves({ [button.dataset.lists]: button.value }));
}
getElement("download-rows").addEventListener("click", () => downloadRows(filters.query));
getElement("download-chosen").addEventListener("click", () => downloadRows({ rows: state.getIntegers("chosen") }));
getElement("clear-chosen").addEventListener("click", () => state.update({ chosen: "" }));
getElement("open-panel").addEventListener("click", () => setPanelOpen(true));
getElement("close-panel").addEventListener("click", () => setPanelOpen(false));
getElement("alert").addEventListener("click", ({ target }) => (target.hidden = true));

state.onChange = renderPage;
setPanelOpen(Boolean(state.get("curve") || state.get("chosen")));
await runTask(() => Promise.all([renderPage(), config.status && followStoreStatus()]));
document.body.dataset.ready = "";
