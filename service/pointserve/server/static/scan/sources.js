// Where a scan comes from: the service's simulator, a user's file, or this tab's saved copy.

import { fetchSimulatedScan, readPoints } from "../api/client.js";
import { literal } from "../api/python.js";
import { matrix } from "../api/tensor.js";
import { count } from "../format.js";
import { Scan } from "./scan.js";

const MAX_FILE_MIB = 128;
const SAVED_SCAN_ID_KEY = "pointserve-scan-id";
const STORE_NAME = "scans";

export async function loadSimulatedScan(signal) {
  const { points, boxes } = await fetchSimulatedScan(signal);
  const [pointCount, columnCount] = points.shape;
  const pythonCount = count(pointCount).replaceAll(",", "_");
  return new Scan({
    name: "Simulated street",
    points: matrix("float32", pointCount, 3, (row, axis) => points.data[row * columnCount + axis]),
    expression: `pointserve.simulate_scan(${pythonCount}).points[:, :3]`,
    labels: Array.from({ length: boxes.shape[0] }, (_, row) => [
      ...boxes.data.subarray(7 * row, 7 * row + 7),
    ]),
  });
}

/** Upload `file` to the service's reader. `selectors` is the text after "name:" in a command. */
export async function loadScanFile(file, selectors, signal) {
  if (file.size > MAX_FILE_MIB * 2 ** 20) {
    throw new Error(
      `${file.name} is larger than this page's ${MAX_FILE_MIB} MiB; use the Python client.`,
    );
  }
  // Otherwise, fetch reports a directory or a deleted file as a network error.
  const content = await file.arrayBuffer().catch(() => {
    throw new Error(`${file.name} cannot be read.`);
  });
  const { points, shape, dtype, warnings } = await readPoints(file.name, selectors, content, signal);
  const path = literal(selectors ? `${file.name}:${selectors}` : file.name);
  const pointsDtype = `float${8 * points.data.BYTES_PER_ELEMENT}`;
  const conversion = dtype === pointsDtype ? "" : `.astype("${pointsDtype}")`;
  const expression = `pointserve.read_points(${path}, columns=[0, 1, 2])${conversion}`;
  return new Scan({ name: file.name, points, expression, columnCount: shape[1], warnings });
}

/** Save a file's scan for a reload of this tab, or delete the saved copy if `scan` is simulated. */
export async function saveScan(scan) {
  const [savedId, id] = [sessionStorage.getItem(SAVED_SCAN_ID_KEY), String(Math.random())];
  sessionStorage.removeItem(SAVED_SCAN_ID_KEY);
  if (scan.labels) {
    if (savedId) await accessStore((store) => store.delete(savedId));
    return;
  }
  // Only one scan is stored, so closed tabs do not accumulate them.
  await accessStore((store) => {
    store.clear();
    return store.put(scan.fields, id);
  });
  sessionStorage.setItem(SAVED_SCAN_ID_KEY, id);
}

/** Return this tab's saved scan, or undefined. */
export async function loadSavedScan() {
  const id = sessionStorage.getItem(SAVED_SCAN_ID_KEY);
  const fields = id && (await accessStore((store) => store.get(id)));
  return fields ? new Scan(fields) : undefined;
}

/** Run one transaction. The result is undefined if storage is disabled or full. */
function accessStore(createRequest) {
  return new Promise((resolve) => {
    const opening = indexedDB.open("pointserve");
    opening.onupgradeneeded = () => opening.result.createObjectStore(STORE_NAME);
    opening.onerror = () => resolve();
    opening.onsuccess = () => {
      const transaction = opening.result.transaction(STORE_NAME, "readwrite");
      const request = createRequest(transaction.objectStore(STORE_NAME));
      transaction.oncomplete = () => resolve(request.result);
      transaction.onabort = () => resolve();
      opening.result.close();
    };
  });
}
