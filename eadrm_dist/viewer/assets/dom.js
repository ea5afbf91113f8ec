// Helpers for elements, numbers, files and tooltips. Every string becomes a text node or an attribute, never markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const TOOLTIP_MARGIN = 12;

export const getElement = (id) => document.getElementById(id);

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Create an HTML element. A function among `attributes` listens to the event of that name. */
export function createElement(tag, attributes = {}, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

/** Create an SVG element, as `createElement` does. */
export function createSvgElement(tag, attributes = {}, ...children) {
  return fillElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

/** Create a button that looks like a link. */
export function createLinkButton(text, click) {
  return createElement("button", { type: "button", class: "link", click }, text);
}

export const formatInteger = (count) => count.toLocaleString("en");
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

/** Format `value` to `figures` significant figures, with an exponent only if it is very large or small. */
export function formatNumber(value, figures = 3) {
  const rounded = Number(value.toPrecision(figures));
  const needsExponent = rounded !== 0 && (Math.abs(rounded) < 1e-4 || Math.abs(rounded) >= 1e7);
  return needsExponent ? rounded.toExponential().replace("e+", "e") : String(rounded);
}

export const createRange = (length) => Array.from({ length }, (_, index) => index);
export const decodeBase64 = (text) => Uint8Array.from(atob(text), (character) => character.charCodeAt(0));

/** Let the browser save `content`, which is a URL or a Blob, as `fileName`. */
export function saveFile(content, fileName) {
  const href = content instanceof Blob ? URL.createObjectURL(content) : content;
  createElement("a", { href, download: fileName }).click();
}

/** Show `text` beside the window position (`x`, `y`). */
export function showTooltip(text, x, y) {
  const tooltip = getElement("tooltip");
  tooltip.textContent = text;
  tooltip.hidden = false;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - TOOLTIP_MARGIN;
  const fitsBelow = y + tooltip.offsetHeight + 2 * TOOLTIP_MARGIN < innerHeight;
  tooltip.style.left = `${Math.max(0, Math.min(x + TOOLTIP_MARGIN, maxLeft))}px`;
  tooltip.style.top = `${fitsBelow ? y + TOOLTIP_MARGIN : y - tooltip.offsetHeight - 2 * TOOLTIP_MARGIN}px`;
}

export function hideTooltip() {
  getElement("tooltip").hidden = true;
}

/** Show the `aria-description` of any element as a tooltip while it has the pointer or the focus. */
export function enableDescriptionTooltips() {
  const showDescription = ({ target }) => {
    const described = target.closest("[aria-description]");
    if (!described) return;
    const { left, bottom } = described.getBoundingClientRect();
    showTooltip(described.getAttribute("aria-description"), left - TOOLTIP_MARGIN, bottom - TOOLTIP_MARGIN / 2);
  };
  for (const type of ["pointerover", "focusin"]) document.addEventListener(type, showDescription);
  for (const type of ["pointerout", "focusout", "wheel"])
    document.addEventListener(type, hideTooltip, { passive: true });
  document.addEventListener("keydown", ({ key }) => key === "Escape" && hideTooltip());
}
