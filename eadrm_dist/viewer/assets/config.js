// The data that `page.py` embedded in the page.
import { decodeBase64, formatNumber, getElement } from "./dom.js";

const packedConfig = new Blob([decodeBase64(getElement("config").textContent)]);
export const config = await new Response(packedConfig.stream().pipeThrough(new DecompressionStream("gzip"))).json();

/** Return the symbol and factor of the largest unit in which `dose` is at least 1, or else of the stored unit. */
export function selectDoseUnit(dose) {
  return (
    config.doseUnitFactors.find(([, factor]) => Number((dose / factor).toPrecision(3)) >= 1) ?? [config.doseUnit, 1]
  );
}

export function formatDose(dose) {
  const [symbol, factor] = selectDoseUnit(dose);
  return `${formatNumber(dose / factor)} ${symbol}`.trim();
}
