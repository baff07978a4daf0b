// Calls to the public API. Addresses are relative, so the page also works under a path prefix.
//
// A call is {inputs, steps, outputs, backend, soc}, as in POST /v1/pipeline, except that each input
// is {tensor, python} and that `outputs` maps the caller's own names to references.
// A call of a served model has its name as `model`, and no steps.

import { decode, encode } from "./msgpack.js";
import { fromWire, toWire } from "./tensor.js";

const KEY_ITEM = "pointserve-api-key";

/** The service's own refusal. */
class Problem extends Error {
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** The key lasts as long as the tab. */
export const setKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const serviceUrl = () => new URL(".", location.href).href.replace(/\/$/, "");

export async function listBackends(signal) {
  return (await request("v1/backends", { signal })).json();
}

export async function listModels(signal) {
  return (await request("v1/models", { signal })).json();
}

/** Return the simulated scan's {points, boxes}. */
export async function fetchSimulatedScan(signal) {
  const response = await request("static/simulated.msgpack", { signal });
  return mapValues(decode(await response.arrayBuffer()).outputs, fromWire);
}

/** Return the {points, shape, dtype, warnings} of a file's content. */
export async function readPoints(name, selectors, body, signal) {
  const path = `v1/read_points?${new URLSearchParams({ name, selectors })}`;
  const headers = { "content-type": "application/octet-stream" };
  const response = await request(path, { method: "POST", headers, body, signal });
  const { outputs, ...properties } = decode(await response.arrayBuffer());
  return { ...properties, points: fromWire(outputs.points) };
}

/** Gives {outputs, steps, timing, roundTripMs}, where each step has its `op` beside its report. */
export async function run(call, signal) {
  const began = performance.now();
  const send = call.model ? runModel : call.steps.length === 1 ? runOperator : runPipeline;
  const reply = await send(call, signal);
  return {
    outputs: mapValues(call.outputs, (reference) => fromWire(reply.outputs[reference])),
    steps: reply.steps.map((report, i) => ({ ...report, op: call.steps?.[i].op ?? report.name })),
    timing: reply.timing,
    roundTripMs: performance.now() - began,
  };
}

async function runOperator({ inputs, steps: [step], outputs, backend, soc }, signal) {
  const reply = await post(`v1/ops/${step.op}`, signal, {
    inputs: mapValues(step.inputs, (name) => toWire(inputs[name].tensor)),
    attrs: step.attrs,
    outputs: Object.values(outputs).map((reference) => reference.split(".")[1]),
    backend,
    soc,
  });
  const named = Object.entries(reply.outputs).map(([name, value]) => [
    `${step.name}.${name}`,
    value,
  ]);
  return { outputs: Object.fromEntries(named), steps: [reply], timing: reply.timing };
}

function runModel({ model, inputs, outputs }, signal) {
  return post(`v1/models/${model}`, signal, {
    inputs: mapValues(inputs, ({ tensor }) => toWire(tensor)),
    outputs: Object.values(outputs),
  });
}

function runPipeline({ inputs, steps, outputs, backend, soc }, signal) {
  return post("v1/pipeline", signal, {
    inputs: mapValues(inputs, ({ tensor }) => toWire(tensor)),
    steps,
    outputs: Object.values(outputs),
    backend,
    soc,
  });
}

async function post(path, signal, message) {
  const headers = { "content-type": "application/msgpack" };
  const response = await request(path, { method: "POST", headers, body: encode(message), signal });
  return decode(await response.arrayBuffer());
}

/** `fetch`, with the key, and an error that can be shown for anything but success. */
async function request(path, options = {}) {
  const headers = new Headers(options.headers);
  if (hasKey()) headers.set("authorization", `Bearer ${sessionStorage.getItem(KEY_ITEM)}`);
  const response = await fetch(path, { ...options, headers }).catch(() => {
    options.signal?.throwIfAborted();
    throw new Error(`The service at ${serviceUrl()} does not answer.`);
  });
  if (response.ok) return response;
  // A proxy may answer with a page of its own.
  const { detail } = await response.json().catch(() => ({}));
  throw new Problem(response.status, detail ?? `The server answered ${response.status}.`);
}

function mapValues(object, change) {
  return Object.fromEntries(Object.entries(object).map(([key, value]) => [key, change(value)]));
}
