// A table's headings, its page of rows and its pager. The headings and the rows are one tab stop each.
import { config } from "./config.js";
import { createElement, formatCount, formatInteger, getElement } from "./dom.js";
import { RouteLoader } from "./sources.js";
import { state } from "./state.js";

const MAX_UNWRAPPED_LENGTH = 14; // characters of a label

/** Create the element of a flag or a reason, whose tooltip explains it. */
export function createNote(note, attributes = {}) {
  return createElement(
    "span",
    { class: "note", "aria-description": config.noteDescriptions[note], ...attributes },
    note,
  );
}

/** Make `focused` the only one of `elements` that the Tab key reaches. */
function setTabStop(elements, focused) {
  for (const element of elements) element.tabIndex = element === focused ? 0 : -1;
}

/** Move the focus among `elements` for a keydown `event`, and return the element that received it, if any. */
function moveFocus(event, elements, previousKey, nextKey) {
  const current = elements.findIndex((element) => element.contains(event.target));
  const target = { [previousKey]: current - 1, [nextKey]: current + 1, Home: 0, End: elements.length - 1 }[event.key];
  if (target === undefined || event.altKey) return undefined;
  event.preventDefault();
  if (!elements[target]) return undefined;
  setTabStop(elements, elements[target]);
  elements[target].focus();
  return elements[target];
}

/**
 * The table in the section `name`, whose state parameters start with `prefix`.
 *
 * `onActivate(row, isPreview)` is called for a click, Enter or an arrow key (a preview), and `onToggle(row)`, which
 * gives each row a checkbox, for that box, Space or a click with a modifier key.
 */
export class TableView {
  rows = [];
  #options;
  #section;
  #headings;
  #body;
  #page = 1;
  #loader = new RouteLoader("rows", (answer) => this.#render(answer));

  constructor(options) {
    const { name, prefix } = (this.#options = options);
    this.#section = getElement(name);
    this.#headings = [...this.#section.querySelectorAll("th button")];
    this.#body = this.#section.querySelector("tbody");
    setTabStop(this.#headings, this.#headings[0]);
    for (const heading of this.#headings) {
      heading.addEventListener("click", () => this.#sortBy(heading));
      heading.addEventListener("keydown", (event) => moveFocus(event, this.#headings, "ArrowLeft", "ArrowRight"));
    }
    const turnToPage = (page) => state.update({ [`${prefix}page`]: page > 1 ? page : "" });
    this.#getPart("previous").addEventListener("click", () => turnToPage(this.#page - 1));
    this.#getPart("next").addEventListener("click", () => turnToPage(this.#page + 1));
    this.#getPart("page").addEventListener("change", ({ target }) => turnToPage(Math.round(target.valueAsNumber)));
    this.#body.addEventListener("click", (event) => this.#handleClick(event));
    this.#body.addEventListener("keydown", (event) => this.#handleKey(event));
  }

  /** The sort order of the state. An unknown column, from an edited address, gives the default one. */
  get sortOrder() {
    const { prefix } = this.#options;
    const sort = state.get(`${prefix}sort`);
    const isKnown = this.#headings.some(({ value }) => value === sort);
    return {
      sort: isKnown ? sort : this.#section.dataset.defaultSort,
      descending: Boolean(state.get(`${prefix}descending`)),
    };
  }

  /** Show the state's page of the rows that pass `filters`. */
  load(filters) {
    const { name, prefix } = this.#options;
    const [page = 1] = state.getIntegers(`${prefix}page`);
    return this.#loader.load({ table: name, query: { ...filters, ...this.sortOrder }, page });
  }

  /** Highlight `currentRow`, and tick `checkedRows`. */
  markRows(currentRow, checkedRows = []) {
    const elements = [...this.#body.rows];
    elements.forEach((element, index) => {
      element.ariaCurrent = String(this.rows[index] === currentRow);
      const checkbox = element.querySelector("input");
      if (checkbox) checkbox.checked = checkedRows.includes(this.rows[index]);
    });
    const focused = elements.find((element) => element.contains(document.activeElement));
    setTabStop(elements, focused ?? elements[this.rows.indexOf(currentRow)] ?? elements[0]);
  }

  #getPart(name) {
    return this.#section.querySelector(`[data-part=${name}]`);
  }

  #sortBy(heading) {
    const { prefix } = this.#options;
    const { sort, descending } = this.sortOrder;
    setTabStop(this.#headings, heading);
    const isReversed = sort === heading.value && !descending;
    state.update({
      [`${prefix}sort`]: heading.value,
      [`${prefix}descending`]: isReversed ? 1 : "",
      [`${prefix}page`]: "",
    });
  }

  #handleClick(event) {
    const element = event.target.closest("tr");
    if (!element) return;
    const { onActivate, onToggle } = this.#options;
    const isToggle = event.target.closest(".checkbox") || event.ctrlKey || event.metaKey || event.shiftKey;
    element.focus({ preventScroll: true });
    (isToggle && onToggle ? onToggle : onActivate)(this.rows[element.sectionRowIndex]);
  }

  #handleKey(event) {
    const { onActivate, onToggle = onActivate } = this.#options;
    const focused = moveFocus(event, [...this.#body.rows], "ArrowUp", "ArrowDown");
    if (focused) onActivate(this.rows[focused.sectionRowIndex], true);
    const action = { Enter: onActivate, " ": onToggle }[event.key];
    if (!action) return;
    event.preventDefault();
    action(this.rows[event.target.closest("tr").sectionRowIndex]);
  }

  #createCell({ dataset: { kind } }, content) {
    if (kind === "notes")
      return createElement(
        "td",
        { class: kind },
        content.map((note) => [createNote(note), " "]),
      );
    return createElement(
      "td",
      { class: kind === "label" && content.length > MAX_UNWRAPPED_LENGTH ? "label long" : kind },
      content,
    );
  }

  #render({ rowCount, hitCount, page, pageCount, substringTerms, rows, cells }) {
    const { noun, onToggle } = this.#options;
    const hadFocus = this.#body.contains(document.activeElement);
    const createCheckboxCell = () =>
      createElement(
        "td",
        { class: "checkbox" },
        createElement("input", { type: "checkbox", tabindex: -1, "aria-label": "Choose this curve" }),
      );
    const createRow = (_, index) =>
      createElement(
        "tr",
        { tabindex: index ? -1 : 0 },
        onToggle && createCheckboxCell(),
        this.#headings.map((heading) => this.#createCell(heading, cells[heading.value][index])),
      );
    this.rows = rows;
    this.#page = page;
    this.#body.replaceChildren(...rows.map(createRow));
    if (hadFocus) this.#body.rows[0]?.focus({ preventScroll: true });

    const { sort, descending } = this.sortOrder;
    for (const heading of this.#headings) {
      heading.parentElement.ariaSort = heading.value === sort ? (descending ? "descending" : "ascending") : null;
    }
    const scope = this.#section.dataset.scope;
    this.#getPart("count").textContent =
      formatCount(rowCount, noun) + (hitCount === null ? "" : `, ${formatCount(hitCount, "hit")}`);
    this.#getPart("substrings").textContent = substringTerms
      .map((term) => `No label${scope} is “${term}”, so these only contain it.`)
      .join(" ");
    Object.assign(this.#getPart("page"), { value: page, max: pageCount });
    this.#getPart("page-count").textContent = formatInteger(pageCount);
    this.#getPart("previous").disabled = page === 1;
    this.#getPart("next").disabled = page === pageCount;
  }
}
