// A point cloud, and what the page needs to know of it.

import { quantiles } from "../statistics.js";

export class Scan {
  /** `points` is an [N,3] tensor, and `expression` is Python that gives the same. */
  constructor(fields) {
    const { name, points, expression, labels = null, columnCount, warnings = [] } = fields;
    Object.assign(this, { fields, name, columnCount, warnings });
    this.dtype = `float${8 * points.data.BYTES_PER_ELEMENT}`;
    this.length = points.shape[0];
    this.python = `points = ${expression}`;
    /** The boxes that came with the scan, if any did. */
    this.labels = labels;
    /** Rows that are not finite stay, so that indices match the file. The operators skip them. */
    this.points = points;
    this.xyz = this.points.data;
    this.finiteRows = finiteRows(this.xyz);
    if (!this.finiteRows.length) {
      throw new Error(`${name} has ${this.length ? "no finite point" : "no points"}.`);
    }
    /** Per axis, [lowest, highest] of all the points, and of all but the strays. */
    this.bounds = [0, 1, 2].map((axis) => this.#extremes(axis));
    this.bulk = [0, 1, 2].map((axis) =>
      quantiles(this.finiteRows.length, (i) => this.xyz[3 * this.finiteRows[i] + axis], 0.02, 0.98),
    );
  }

  #extremes(axis) {
    let [low, high] = [Infinity, -Infinity];
    for (const row of this.finiteRows) {
      low = Math.min(low, this.xyz[3 * row + axis]);
      high = Math.max(high, this.xyz[3 * row + axis]);
    }
    return [low, high];
  }
}

function finiteRows(xyz) {
  const rows = new Int32Array(xyz.length / 3);
  let found = 0;
  for (let row = 0; row < rows.length; row++) {
    if (Number.isFinite(xyz[3 * row] + xyz[3 * row + 1] + xyz[3 * row + 2])) rows[found++] = row;
  }
  return rows.subarray(0, found);
}
