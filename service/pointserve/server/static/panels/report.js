// What the service says about a call: time per phase, work per core, and the Ascend tiling.

import { count, counted, milliseconds } from "../format.js";
import { element, find, withProperties } from "./dom.js";

const PHASES = ["receive", "queue", "decode", "compute", "ascend_model"];
const LIMIT_LABELS = { unsupported: "Unsupported", wrong_result: "Chip kernel defect" };

/** What the user opened or closed stays so from one call to the next. */
const isOpen = new Map();

export function showReport(reply) {
  const sections = reply ? [timeSection(reply), coreSection(reply), ascendSection(reply)] : [];
  find("#report").replaceChildren(...sections.filter(Boolean));
}

function timeSection({ timing, roundTripMs }) {
  const phases = PHASES.filter((phase) => phase !== "ascend_model" || timing.ascend_model_ms);
  const meters = phases.map((phase) => {
    const ms = timing[`${phase}_ms`];
    return meter(phase.replace("ascend_", "NPU "), element("div.bars", bar(ms / timing.total_ms)), ms);
  });
  return element(
    "section",
    element("h2", "Time per phase"),
    element("p.headline.hint", element("b", milliseconds(timing.compute_ms)), " to compute"),
    element("article", meters),
    hint(
      `${milliseconds(timing.total_ms)} in the service, ${milliseconds(roundTripMs)} there and back`,
    ),
  );
}

function coreSection({ steps }) {
  const longest = Math.max(...steps.flatMap((step) => step.tiling.stages.map(busiest)));
  // In a long pipeline only the last step starts open, which leaves room for the Ascend report.
  const articles = steps.map(({ op, backend, tiling, timing }, i) =>
    fold(
      `${op} among ${steps.length}`,
      steps.length <= 2 || i === steps.length - 1,
      heading(op, `${backend.name} · ${milliseconds(timing.compute_ms)}`),
      element(
        "article",
        tiling.stages.map((stage) => stageMeter(stage, longest)),
        Object.entries(backend.skipped).map(([name, reason]) => hint(`Not on ${name}: ${reason}`)),
      ),
    ),
  );
  return element("section", element("h2", "Work per core"), articles);
}

const busiest = (stage) => Math.max(0, ...stage.per_core.map((share) => share.busy_ms));

/** One bar per core, as long as that core was busy. */
function stageMeter(stage, longest) {
  const bars = stage.per_core.map((share) => bar(share.busy_ms / longest));
  const title = [
    `${counted(stage.tasks, "task")} in ${counted(stage.tiles, "tile")} of ${count(stage.tile_size)}`,
    ...stage.per_core.map(
      ({ tasks, busy_ms }, core) =>
        `core ${core}: ${counted(tasks, "task")}, ${milliseconds(busy_ms)}`,
    ),
  ].join("\n");
  const row = meter(stage.name, element("div.bars.cores", bars), busiest(stage));
  return withProperties(row, { title });
}

function ascendSection({ steps }) {
  const modelled = steps.filter((step) => step.tiling.ascend);
  if (!modelled.length) return null;
  const { soc, sdk } = modelled[0].tiling.ascend;
  return element(
    "section",
    element("h2", `Ascend ${soc} tiling and limits`),
    createVerdict(soc, modelled),
    modelled
      .filter(({ tiling }) => !tiling.ascend.limits.some(isMissingAdapter))
      .map(({ op, tiling }) => ascendArticle(op, tiling.ascend, steps.length === 1)),
    hint(`Modelled on DrivingSDK ${sdk}, not read from a device.`),
  );
}

/** A step without an Ascend adapter runs on the CPU on any machine, so it does not count. */
function createVerdict(soc, steps) {
  const findOperators = (matches) =>
    steps.filter(({ tiling }) => tiling.ascend.limits.some(matches)).map(({ op }) => op);
  const cpuOnly = findOperators(isMissingAdapter);
  const [unsupported, incorrect] = ["unsupported", "wrong_result"].map((code) =>
    findOperators((limit) => limit.code === code && !isMissingAdapter(limit)),
  );
  const remark = cpuOnly.length > 0 && ` No adapter, so on the CPU: ${cpuOnly.join(", ")}.`;
  if (!unsupported.length && !incorrect.length) {
    return element("p.verdict.fits", element("b", `Runs on a ${soc}`), remark);
  }
  const reasons = [
    unsupported.length && `The chip does not support this call of ${unsupported.join(", ")}.`,
    incorrect.length && `The chip's kernel would miscompute ${incorrect.join(", ")}.`,
  ];
  const backends = [...new Set(steps.map(({ backend }) => backend.name))].join(" and ");
  return element(
    "p.verdict",
    element("b", `Would not run on a ${soc}`),
    `${reasons.filter(Boolean).join(" ")} The picture is unaffected: it comes from ${backends}.`,
    remark,
  );
}

const isMissingAdapter = ({ message }) => message.includes("no Ascend adapter");

function ascendArticle(op, { key, cores, data, limits }, startsOpen) {
  const verdicts = limits.map(({ code, message }) =>
    element("p.limit", element("b", `${LIMIT_LABELS[code]}: `), message),
  );
  return element(
    "article",
    heading(op, data ? `key ${key} · ${counted(cores, "core")}` : "no tiling model"),
    verdicts.length ? verdicts : element("p.limit.fits", "Breaks no known limit"),
    data ? tilingTable(op, data, startsOpen) : null,
  );
}

function tilingTable(op, data, startsOpen) {
  const fields = Object.entries(data).flatMap(([name, value]) => [
    element("dt", name),
    element("dd", typeof value === "number" && value % 1 ? value.toPrecision(7) : value),
  ]);
  return fold(op, startsOpen, element("span.hint", "TilingData"), element("dl", fields));
}

function fold(key, startsOpen, title, content) {
  const details = element("details", element("summary", title), content);
  const open = isOpen.get(key) ?? startsOpen;
  return withProperties(details, { open, ontoggle: () => isOpen.set(key, details.open) });
}

const hint = (text) => element("p.hint", text);
const heading = (op, note) => element("div.row", element("code", op), element("span.hint", note));
const bar = (share) => withProperties(element("i"), { style: { width: `${100 * share || 0}%` } });
const meter = (name, bars, ms) =>
  element("div.meter", element("span", name), bars, element("span", milliseconds(ms)));
