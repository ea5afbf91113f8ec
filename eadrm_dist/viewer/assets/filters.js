// The filter forms. Each field's name is that of its state parameter.
import { config } from "./config.js";
import { createElement, getElement } from "./dom.js";
import { RouteLoader } from "./sources.js";
import { state } from "./state.js";

/** Write each change of a field of `form` to the state, together with `resets`. */
export function bindForm(form, resets) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", ({ target }) => {
    state.update({ [target.name]: target.value, ...resets }, target.matches("input") ? target.name : undefined);
  });
}

/** Show the state in the fields of `form`. A field that is current is left alone, so its caret stays. */
export function fillForm(form) {
  for (const field of form.querySelectorAll("[name]")) {
    if (field.value !== state.get(field.name)) field.value = state.get(field.name);
  }
}

/** Parse the number in a range's `field`, which may have a unit if it is a dose. It is NaN if it is invalid. */
function parseBound(field) {
  const [, number, unit] = field.value.replace("−", "-").match(/^\s*(.*?[\d.])\s*([^\d\s.]*)\s*$/) ?? [];
  const normaliseUnit = (symbol) => symbol.replace(/^[uμ]/i, "µ").toLowerCase();
  const units = "dose" in field.dataset ? config.doseUnitFactors : [];
  return Number(number) * (unit ? units.find(([symbol]) => normaliseUnit(symbol) === normaliseUnit(unit))?.[1] : 1);
}

/** The filters of the table of curves, and the list of those that are active. */
export class CurveFilters {
  // A new filter returns to the first page, whose first curve is then shown.
  static #RESETS = { page: "", curve: "", map: "" };
  #form = getElement("curves").querySelector("form");
  #fields = [...this.#form.querySelectorAll("[name]")];
  #plateName;
  #plateLoader = new RouteLoader("plate", (plate) => (this.#plateName = plate?.name));

  constructor() {
    bindForm(this.#form, CurveFilters.#RESETS);
    getElement("clear-filters").addEventListener("click", () => {
      this.replace({});
      this.#fields[0].focus();
    });
  }

  /** The filters as the fields of a query. */
  get query() {
    const query = {
      search: state.get("search"),
      labels: {},
      predicates: [],
      ranges: {},
      plate: state.getIntegers("plate")[0],
    };
    for (const field of this.#fields.filter(({ value }) => value)) {
      const { label, range, end } = field.dataset;
      if (field.matches("select")) query.predicates.push(field.value);
      else if (label !== undefined) query.labels[label] = field.value;
      else if (range && Number.isFinite(parseBound(field)))
        (query.ranges[range] ??= [null, null])[end] = parseBound(field);
    }
    return query;
  }

  /** Clear every filter, and then set the state parameters `changes`. */
  replace(changes) {
    const cleared = Object.fromEntries(this.#fields.map(({ name }) => [name, ""]));
    return state.update({ ...cleared, plate: "", ...CurveFilters.#RESETS, ...changes });
  }

  /** Show the state in the form at once, and then list the active filters. */
  async render() {
    fillForm(this.#form);
    const [plate] = state.getIntegers("plate");
    await this.#plateLoader.load(plate === undefined ? undefined : { index: plate });
    const chips = [];
    for (const field of this.#fields) {
      const isInvalid = Boolean(field.value && field.dataset.range && !Number.isFinite(parseBound(field)));
      field.ariaInvalid = String(isInvalid);
      const value = field.selectedOptions?.[0]?.text ?? field.value;
      if (field.value)
        chips.push(
          this.#createChip(field.name, `${field.ariaLabel}: ${value}${isInvalid ? " (not a number, so ignored)" : ""}`),
        );
    }
    if (this.#plateName !== undefined) chips.push(this.#createChip("plate", `Plate: ${this.#plateName}`));
    getElement("filter-chips").replaceChildren(...chips);
    getElement("curves").classList.toggle("filtered", chips.length > 0);
  }

  #createChip(name, text) {
    const removeFilter = () => {
      state.update({ [name]: "", ...CurveFilters.#RESETS });
      this.#fields[0].focus({ preventScroll: true });
    };
    return createElement(
      "button",
      { type: "button", class: "chip", "aria-label": `Remove the filter ${text}`, click: removeFilter },
      text,
    );
  }
}
