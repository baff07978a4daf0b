// Connects the page's elements to the playground, and opens the saved or the simulated scan.

import { listModels, setKey } from "./api/client.js";
import { DEMOS } from "./demos/index.js";
import { createModelDemo } from "./demos/models.js";
import { copyCode } from "./panels/code.js";
import { showDemos } from "./panels/controls.js";
import { find } from "./panels/dom.js";
import { listenForFiles } from "./panels/files.js";
import { showError } from "./panels/notices.js";
import { Playground, savedState } from "./playground.js";
import { loadSavedScan, loadScanFile, loadSimulatedScan } from "./scan/sources.js";
import { listenForGestures, ZOOM_STEP } from "./view/gestures.js";
import { Viewport } from "./view/viewport.js";

const viewport = new Viewport(find("canvas"));
const getTarget = () => ({ backend: find("#backend").value, soc: find("#soc").value || undefined });
const playground = new Playground(viewport, getTarget, addModelDemos);

async function addModelDemos(signal) {
  const modelDemos = (await listModels(signal)).map(createModelDemo);
  if (!modelDemos.length) return;
  const savedDemo = modelDemos.find(({ title }) => title === savedState.demo);
  if (savedDemo) playground.choose(savedDemo);
  showDemos([...DEMOS, ...modelDemos], playground.demo, (demo) => playground.choose(demo));
}

listenForFiles((files) => {
  if (files.length > 1) showError(`That is ${files.length} files; drop one scan at a time.`);
  else playground.open((signal, selectors) => loadScanFile(files[0], selectors, signal));
});

listenForGestures(viewport, {
  editable: () => playground.editableBoxes,
  edited() {
    viewport.redraw();
    playground.refresh();
  },
});

find("#key").onsubmit = (event) => {
  event.preventDefault();
  setKey(find("#key input").value.trim());
  find("#key").hidden = true;
  playground.retry();
};
find("#selectors").onsubmit = (event) => {
  event.preventDefault();
  playground.retry(find("#selectors input").value.trim().replace(/^:/, ""));
};
find("#target").onchange = () => playground.refresh();
find("#retry").onclick = () => playground.retry();
find("#cancel").onclick = () => playground.cancel();
find("#close-error").onclick = () => showError("");
find("#simulated").onclick = () => playground.open(loadSimulatedScan);
find("#copy").onclick = copyCode;
find("#zoom-in").onclick = () => viewport.zoom(ZOOM_STEP);
find("#zoom-out").onclick = () => viewport.zoom(1 / ZOOM_STEP);
find("#fit").onclick = () => viewport.fit();

const initialDemo = DEMOS.find(({ title }) => title === savedState.demo) ?? DEMOS[0];
showDemos(DEMOS, initialDemo, (demo) => playground.choose(demo));
playground.choose(initialDemo);
playground.open(async (signal) => (await loadSavedScan()) ?? loadSimulatedScan(signal));
