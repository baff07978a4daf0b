// The text around the view: which scan it is, what came out, and what went wrong.

import { count, counted, decimal } from "../format.js";
import { RESULT } from "../view/colours.js";
import { element, find, withProperties } from "./dom.js";

export function showScanName({ name, length, finiteRows, dtype, columnCount, warnings, labels }) {
  const holes = length - finiteRows.length;
  const facts = [
    counted(length, "point"),
    holes && `${count(holes)} not finite`,
    columnCount && counted(columnCount, "column"),
    dtype,
  ];
  find("#warnings").textContent = warnings.join(". ");
  find("#simulated").hidden = Boolean(labels);
  find("#scan").replaceChildren(element("b", name), ` · ${facts.filter(Boolean).join(" · ")}`);
}

export function showCaptions({ summary = "", legend }) {
  find("#summary").textContent = summary;
  find("#legend").replaceChildren(...(legend ? legendOf(legend) : []));
}

function legendOf({ label, range }) {
  return [
    label,
    withProperties(element("div.ramp"), { style: { background: RESULT.gradient } }),
    element(
      "div.row",
      range.map((end) => element("span", decimal(end))),
    ),
  ];
}

/** If `selectors` is a string, also show the input that reads the file again with other ones. */
export function showError(message, { canRetry = false, selectors } = {}) {
  find("#error p").textContent = message;
  find("#error").hidden = !message;
  find("#retry").hidden = !canRetry;
  find("#selectors").hidden = selectors === undefined;
  find("#selectors input").value = selectors ?? "";
}

export function askForKey() {
  find("#key").hidden = false;
  find("#key input").select();
}

export function showBusy(busy) {
  find("main").ariaBusy = busy;
}
