// The two sources of the page's data: the viewer's server, and the excerpt that a report embeds.
import { config } from "./config.js";
import { createRange, getElement, saveFile } from "./dom.js";

/** Sends requests to `server.py`, and emits a "status" event with the store's state after each. */
class ServerSource extends EventTarget {
  #token = new URLSearchParams(location.search).get("token");

  async request(route, body = {}) {
    const response = await fetch(`${route}?${new URLSearchParams({ token: this.#token })}`, {
      method: "POST",
      body: JSON.stringify(body),
    }).catch(() => Promise.reject(new Error("The viewer has stopped. Start it again.")));
    if (!response.ok) throw new Error(await response.text());
    const answer = await response.json();
    this.dispatchEvent(new CustomEvent("status", { detail: answer.status }));
    return answer;
  }

  async download(query) {
    await this.request("prepare_download"); // a refusal of the download itself could not be shown
    saveFile(`download?${new URLSearchParams({ token: this.#token, query: JSON.stringify(query) })}`, "curves.csv");
  }
}

/** Return a pattern for `term` that ignores punctuation, except between digits. */
function buildTermPattern(term) {
  const punctuation = config.optionalPunctuation;
  const tokens = term.match(new RegExp(`\\d+(?:${punctuation}+\\d+)*|(?!${punctuation}).`, "gu")) ?? [];
  return tokens.map((token) => token.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join(`${punctuation}*`);
}

/** Selects among the values that `report.py` computed, by the rules of `table_query.py` and `session.py`. */
class EmbeddedSource extends EventTarget {
  #excerpt;
  #indexByRow;

  constructor(excerpt) {
    super();
    this.#excerpt = excerpt;
    this.#indexByRow = new Map(excerpt.curves.map(({ row }, index) => [row, index]));
  }

  async request(route, body) {
    const handlers = { rows: this.#getRows, markers: this.#getMarkers, curves: this.#getCurves, plate: this.#getPlate };
    return handlers[route].call(this, body);
  }

  async download(query) {
    const { curves, csvHeader, csvRecords } = this.#excerpt;
    const records = this.#findIndices("curves", query).indices.map((index) => csvRecords[index]);
    const isPartial = curves.length < config.curveCount && !query.rows;
    const fileName = isPartial ? `partial_from_${curves.length}_of_${config.curveCount}_curves.csv` : "curves.csv";
    saveFile(new Blob([csvHeader, ...records], { type: "text/csv" }), fileName);
  }

  #findIndices(tableName, { search = "", labels = {}, predicates = [], ranges = {}, plate, rows, sort, descending }) {
    const table = this.#excerpt.tables[tableName];
    const allIndices = createRange(table.rows.length);
    const { wordDelimiter, optionalPunctuation } = config;
    const matchAnyLabel = (pattern) => {
      const expression = new RegExp(pattern, "iu");
      return (index) => Object.values(table.labels).some((texts) => expression.test(texts[index]));
    };
    const conditions = [];
    const substringTerms = [];
    for (const term of search.split(new RegExp(wordDelimiter))) {
      const pattern = buildTermPattern(term);
      if (!pattern) continue;
      const padded = `${optionalPunctuation}*${pattern}${optionalPunctuation}*`;
      const hasWord = matchAnyLabel(`(^|${wordDelimiter})${padded}($|${wordDelimiter})`);
      const hasSubstring = matchAnyLabel(pattern);
      const isSubstring = !allIndices.some(hasWord) && allIndices.some(hasSubstring);
      conditions.push(isSubstring ? hasSubstring : hasWord);
      if (isSubstring) substringTerms.push(term);
    }
    for (const [name, text] of Object.entries(labels)) {
      conditions.push((index) => table.labels[name][index].toLowerCase() === text.toLowerCase());
    }
    for (const name of predicates) conditions.push((index) => table.predicates[name][index]);
    for (const [name, [minimum, maximum]] of Object.entries(ranges)) {
      const [lowerBounds, upperBounds] = table.ranges[name]; // in single precision
      if (minimum !== null) conditions.push((index) => (lowerBounds[index] ?? NaN) >= Math.fround(minimum));
      if (maximum !== null) conditions.push((index) => (upperBounds[index] ?? NaN) <= Math.fround(maximum));
    }
    if (plate !== undefined)
      conditions.push((index) => this.#getPlate({ index: plate }).rows.includes(table.rows[index]));
    if (rows) conditions.push((index) => rows.includes(table.rows[index]));

    const keys = table.sortKeys[sort || table.defaultSort];
    const indices = allIndices.filter((index) => conditions.every((condition) => condition(index)));
    indices.sort((a, b) => (keys[a] === null) - (keys[b] === null) || (descending ? -1 : 1) * (keys[a] - keys[b]));
    return { table, indices, substringTerms };
  }

  #getRows({ table: tableName, query, page: requestedPage }) {
    const { table, indices, substringTerms } = this.#findIndices(tableName, query);
    const pageCount = Math.max(1, Math.ceil(indices.length / table.pageSize));
    const page = Math.min(Math.max(requestedPage, 1), pageCount);
    const pageIndices = indices.slice((page - 1) * table.pageSize, page * table.pageSize);
    return {
      rowCount: indices.length,
      hitCount: table.predicates.hit ? indices.filter((index) => table.predicates.hit[index]).length : null,
      page,
      pageCount,
      substringTerms,
      rows: pageIndices.map((index) => table.rows[index]),
      cells: selectFromColumns(table.cells, pageIndices),
    };
  }

  #getMarkers({ plot, query }) {
    const markers = this.#excerpt.markers[plot];
    const { indices } = this.#findIndices("curves", query);
    return selectFromColumns(
      markers,
      indices.filter((index) => markers.x[index] !== null && markers.y[index] !== null),
    );
  }

  #getCurves({ rows, focus }) {
    if (!rows.every((row) => this.#indexByRow.has(row))) {
      throw new Error("That curve is not in this report. `eadrm view` shows every curve.");
    }
    const { curves, replicateGroups, markers, plates } = this.#excerpt;
    const indices = rows.map((row) => this.#indexByRow.get(row));
    const isReplicate = (_, index) => index !== indices[0] && replicateGroups[index] === replicateGroups[indices[0]];
    const replicates = rows.length === 1 ? curves.filter(isReplicate) : [];
    const focusPlates = new Set(curves[this.#indexByRow.get(focus)].points.plate);
    return {
      curves: indices.map((index) => curves[index]),
      replicates: replicates.slice(0, config.maxReplicates),
      replicateCount: replicates.length,
      markers: Object.fromEntries(
        Object.keys(markers).map((plot) => [plot, selectFromColumns(markers[plot], indices)]),
      ),
      plates: [...focusPlates].filter((plate) => plate >= 0).map((plate) => plates[plate]),
      exclusions: [],
    };
  }

  #getPlate({ index }) {
    const { plates, plateMaps, mappedPlates } = this.#excerpt;
    if (!plates?.[index]) throw new Error("That plate is not in this report. `eadrm view` shows every plate.");
    return { ...plates[index], map: plateMaps[index], isMapOmitted: !mappedPlates.includes(index) };
  }
}

function selectFromColumns(columns, indices) {
  return Object.fromEntries(
    Object.entries(columns).map(([name, values]) => [name, indices.map((index) => values[index])]),
  );
}

export const source = config.excerpt ? new EmbeddedSource(config.excerpt) : new ServerSource();

let pendingTaskCount = 0;

/** Run the asynchronous `task` while the page is marked as busy, and show its error, if any, in the alert. */
export async function runTask(task) {
  document.body.ariaBusy = String(++pendingTaskCount > 0);
  try {
    await task();
  } catch (error) {
    Object.assign(getElement("alert"), { textContent: error.message, hidden: false });
  } finally {
    document.body.ariaBusy = String(--pendingTaskCount > 0);
  }
}

/** Loads one route. It skips a request that equals the previous one, and drops an answer that a later request outdates. */
export class RouteLoader {
  static #epoch = 0;
  #route;
  #onAnswer;
  #key;
  #promise;

  constructor(route, onAnswer) {
    this.#route = route;
    this.#onAnswer = onAnswer;
  }

  /** Make every loader repeat its next request, since the screen's results have changed. */
  static invalidateAll() {
    RouteLoader.#epoch++;
  }

  /** Request `body`, and pass the answer to `onAnswer`. Without `body`, pass nothing. */
  load(body) {
    const key = JSON.stringify([RouteLoader.#epoch, body]);
    if (key === this.#key) return this.#promise;
    this.#key = key;
    this.#promise = Promise.resolve(body && source.request(this.#route, body)).then(
      (answer) => key === this.#key && this.#onAnswer(answer),
      (error) => {
        if (key === this.#key) this.#key = undefined;
        throw error;
      },
    );
    return this.#promise;
  }
}
