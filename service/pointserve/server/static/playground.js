// What is chosen, and the loop that keeps the result on screen true to it.

import * as client from "./api/client.js";
import { asPython } from "./api/python.js";
import { showCode } from "./panels/code.js";
import { showBackends, showParameters } from "./panels/controls.js";
import { askForKey, showBusy, showCaptions, showError, showScanName } from "./panels/notices.js";
import { showReport } from "./panels/report.js";
import { Boxes } from "./scan/boxes.js";
import { saveScan } from "./scan/sources.js";

const STATE_KEY = "pointserve-state";

/** The demonstration, parameters and boxes that this tab had before it was reloaded. */
export const savedState = JSON.parse(sessionStorage.getItem(STATE_KEY)) ?? { values: {} };

export class Playground {
  #viewport;
  #target;
  #onConnect;
  #scan;
  #boxes;
  #demo;
  #values = savedState.values;
  #backends;
  /** The AbortControllers of the scan that is loading and of the call that is running, if any. */
  #loadController;
  #callController;
  #outdated = false;
  /** Repeats the load or the call that failed last. Takes the selectors for a file. */
  retry = () => this.refresh();

  /** `target()` gives the {backend, soc} to ask for. `onConnect(signal)` precedes the first call. */
  constructor(viewport, target, onConnect) {
    this.#onConnect = onConnect;
    this.#viewport = viewport;
    this.#target = target;
  }

  get demo() {
    return this.#demo;
  }

  get editableBoxes() {
    return this.#demo.editsBoxes ? this.#boxes : undefined;
  }

  choose(demo) {
    const initial = Object.entries(demo.parameters).map(([name, { initial }]) => [name, initial]);
    // JSON omits a parameter whose value is undefined, and only its initial value can be that.
    this.#values[demo.title] = { ...Object.fromEntries(initial), ...this.#values[demo.title] };
    this.#demo = demo;
    showParameters(demo, this.#values[demo.title], () => this.refresh());
    this.#show({}, null);
    this.refresh();
  }

  /** Show the Scan that `load(signal, selectors)` resolves to. On failure, the last one stays. */
  async open(load, selectors = "") {
    this.#loadController?.abort();
    const controller = (this.#loadController = new AbortController());
    showError("");
    this.#updateBusyState();
    try {
      const scan = await load(controller.signal, selectors);
      controller.signal.throwIfAborted();
      this.#setScan(scan);
      await saveScan(scan);
    } catch (error) {
      if (controller !== this.#loadController) return; // A later load replaced this one.
      this.retry = (newSelectors = selectors) => this.open(load, newSelectors);
      this.#showFailure(error, selectors);
    }
    if (controller === this.#loadController) this.#loadController = undefined;
    this.#updateBusyState();
  }

  cancel() {
    this.#outdated = false;
    this.#loadController?.abort();
    this.#callController?.abort();
  }

  /** One call at a time: whatever changes meanwhile goes into a single next one. */
  async refresh() {
    this.#outdated = true;
    if (!this.#scan) return;
    showError("");
    this.#saveState();
    if (this.#callController) return;
    while (this.#outdated) {
      this.#outdated = false;
      this.#callController = new AbortController();
      this.#updateBusyState();
      await this.#runOnce(this.#callController.signal);
    }
    this.#callController = undefined;
    this.#updateBusyState();
  }

  #setScan(scan) {
    const isRestored = !this.#scan && savedState.scanName === scan.name;
    [this.#scan, this.#boxes] = [scan, new Boxes(scan, isRestored ? savedState.boxes : undefined)];
    showScanName(scan);
    this.#show({}, null);
    this.#viewport.showScan(scan);
    this.#callController?.abort(); // Its result is for the previous scan.
    this.refresh();
  }

  #saveState() {
    const [demo, scanName, boxes] = [this.#demo.title, this.#scan.name, this.#boxes.toJSON()];
    sessionStorage.setItem(STATE_KEY, JSON.stringify({ demo, values: this.#values, scanName, boxes }));
  }

  #updateBusyState() {
    showBusy(Boolean(this.#loadController ?? this.#callController));
  }

  async #runOnce(signal) {
    const [scan, demo] = [this.#scan, this.#demo];
    try {
      const values = { ...this.#values[demo.title] };
      const call = { ...demo.prepare(scan, values, this.#boxes), ...this.#target() };
      const service = { url: client.serviceUrl(), needsKey: client.hasKey() };
      showCode(asPython(call, scan.python, service));
      // This comes first since it is small: a missing key is found before a scan is sent.
      if (!this.#backends) {
        await this.#onConnect(signal);
        showBackends((this.#backends = await client.listBackends(signal)));
      }
      const reply = await client.run(call, signal);
      if (scan === this.#scan && demo === this.#demo) this.#show(call.scene(reply.outputs), reply);
    } catch (error) {
      if (this.#outdated) return;
      this.#show({}, null);
      this.retry = () => this.refresh();
      this.#showFailure(error);
    }
  }

  #show(scene, reply) {
    this.#viewport.showScene(scene);
    showCaptions(scene);
    showReport(reply);
  }

  /** `selectors` is undefined for a failed call, and a string for a failed load. */
  #showFailure(error, selectors) {
    if (error.status === 401) {
      showError(client.hasKey() ? "The service refused that key." : "");
      askForKey();
    } else if (error.name === "AbortError") {
      showError("Cancelled.", { canRetry: true });
    } else if (selectors !== undefined && error.status === 422) {
      const needsSelectors = selectors || /as in \S.*:/.test(error.message);
      const suggestion = error.message.match(/as in '?[^:]+:([a-z0-9:<>]+)'?$/)?.[1];
      showError(error.message, { selectors: needsSelectors ? (suggestion ?? selectors) : undefined });
    } else {
      showError(error.message, { canRetry: true });
    }
  }
}
