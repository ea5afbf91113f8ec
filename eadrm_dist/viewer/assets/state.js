// The page's state: its filters, sort order, page and chosen curves. It is stored in the fragment of the URL, so that
// reloading, the Back button and a copied link all restore it.
import { runTask } from "./sources.js";

const TYPING_DEBOUNCE_MS = 120;

/** Named strings, of which an empty one is absent. `onChange` is called after any change. */
class PageState {
  onChange = () => {};
  #parameters = new URLSearchParams(location.hash.slice(1));
  #lastTypedName;
  #changeCount = 0;

  constructor() {
    addEventListener("popstate", () => {
      this.#parameters = new URLSearchParams(location.hash.slice(1));
      this.#lastTypedName = undefined;
      runTask(this.onChange);
    });
  }

  get(name) {
    return this.#parameters.get(name) ?? "";
  }

  /** Return the comma-separated non-negative integers of the parameter `name`. */
  getIntegers(name) {
    return this.get(name)
      .split(",")
      .filter((text) => /^\d+$/.test(text))
      .map(Number);
  }

  /**
   * Apply `changes`, and add a history entry. Consecutive changes with one `typedName` share an entry, and are rendered
   * only when the keystrokes pause.
   */
  update(changes, typedName) {
    const previous = String(this.#parameters);
    for (const [name, value] of Object.entries(changes)) {
      if (String(value) === "") this.#parameters.delete(name);
      else this.#parameters.set(name, value);
    }
    const isNewEntry = String(this.#parameters) !== previous && !(typedName && typedName === this.#lastTypedName);
    history[isNewEntry ? "pushState" : "replaceState"](null, "", `#${this.#parameters}`);
    this.#lastTypedName = typedName;
    const changeCount = ++this.#changeCount;
    return runTask(async () => {
      if (typedName) await new Promise((resolve) => setTimeout(resolve, TYPING_DEBOUNCE_MS));
      if (changeCount === this.#changeCount) await this.onChange();
    });
  }
}

export const state = new PageState();
