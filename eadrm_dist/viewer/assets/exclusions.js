// The viewer's controls for its store: excluding and restoring points, refitting, and the record of exclusions.
import { config } from "./config.js";
import { createElement, createLinkButton, formatInteger, getElement } from "./dom.js";
import { RouteLoader, runTask, source } from "./sources.js";
import { state } from "./state.js";

function renderRecord({ count, descriptions }) {
  getElement("record").hidden = !count;
  getElement("record-count").textContent = formatInteger(count);
  getElement("record-list").replaceChildren(...descriptions.map((text) => createElement("li", {}, text)));
}

/** Request everything again, keeping the filters and the plotted curves. */
export function reloadResults() {
  RouteLoader.invalidateAll();
  return state.onChange();
}

/** Keep the hit count, the banners and the record in line with the store. */
export async function followStoreStatus() {
  const renderStatus = ({ isStale, hasOutsideEdits, outsideChangeCount, hitCount }) => {
    getElement("hit-count").textContent = formatInteger(hitCount);
    getElement("pending-edits").hidden = !isStale || hasOutsideEdits;
    getElement("outside-edits").hidden = !hasOutsideEdits;
    getElement("store-changed").hidden = hasOutsideEdits || outsideChangeCount === config.status.outsideChangeCount;
  };
  renderStatus(config.status);
  source.addEventListener("status", ({ detail }) => renderStatus(detail));
  getElement("reload").addEventListener("click", () => location.reload());
  const refitStore = async () => {
    renderRecord(await source.request("refit"));
    await reloadResults();
  };
  for (const button of document.querySelectorAll(".refit")) button.addEventListener("click", () => runTask(refitStore));
  renderRecord(await source.request("exclusions"));
}

/** The form that excludes or restores one point. `onClose` is called when the user has finished with it. */
export class ExclusionForm {
  #form = getElement("exclusion");
  #outcome = getElement("exclusion-outcome");
  #onClose;
  #request;
  #headline;

  constructor(onClose) {
    this.#onClose = onClose;
    const close = () => {
      this.hide();
      onClose();
    };
    this.#form.addEventListener("submit", (event) => {
      event.preventDefault();
      close();
      runTask(() => this.#send({ ...this.#request, reason: this.#form.elements.reason.value }, this.#headline));
    });
    this.#form.elements.cancel.addEventListener("click", close);
    this.#form.addEventListener("keydown", ({ key }) => key === "Escape" && close());
  }

  /** Offer to exclude or restore the point at `index` of `curve`, which arrived with the store's `status`. */
  show({ row, points, headline }, index, description, status) {
    const { reason, send } = this.#form.elements;
    const undo = Boolean(points.masked[index]);
    this.#request = { row, point: points.index[index], undo, outside_change_count: status.outsideChangeCount };
    this.#headline = headline;
    getElement("exclusion-point").textContent = description;
    Object.assign(reason, { value: "", hidden: undo, disabled: undo });
    send.textContent = undo ? "Undo its exclusion" : "Exclude";
    this.#form.hidden = false;
    this.#outcome.hidden = true;
    this.#outcome.replaceChildren();
    setTimeout(() => (undo ? send : reason).focus()); // after the click has moved the focus
  }

  hide() {
    this.#form.hidden = this.#outcome.hidden = true;
  }

  async #send(request, previousHeadline) {
    // The curve stays in the panel, even if its refit moves it off the table's first row.
    state.update({ curve: request.row });
    try {
      renderRecord(await source.request("exclude", request));
    } finally {
      await reloadResults(); // also after a refusal, whose cause may be a change to the store
    }
    if (state.getIntegers("curve")[0] !== request.row) return;
    const undo = () => {
      this.#onClose();
      runTask(() => this.#send({ ...request, undo: true }));
    };
    const message = `${request.undo ? "Restored" : "Excluded"}. ${previousHeadline ? `Before: ${previousHeadline}. ` : ""}`;
    this.#outcome.replaceChildren(message, request.undo ? "" : createLinkButton("Undo", undo));
    this.#outcome.hidden = false;
  }
}
