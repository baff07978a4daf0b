// The boxes on a scan, which the user may move, turn, add and remove.
// A box is [x, y, z, dx, dy, dz, yaw], with z its bottom face.

import { createBoxAt, floorAt, placeBoxes } from "./placement.js";

const MIN_LENGTH = 1;

export class Boxes {
  #scan;
  #rows;

  constructor(scan, rows) {
    this.#scan = scan;
    this.#rows = rows;
  }

  /** Return the rows, or undefined if they are not placed yet. */
  toJSON() {
    return this.#rows;
  }

  /** Placed on first use. An edit replaces the list, so a call that is under way keeps its own. */
  get rows() {
    return (this.#rows ??= (this.#scan.labels ?? placeBoxes(this.#scan)).map(rounded));
  }

  /** A function that drags whatever lies within `reach` of the point to another, or null. */
  grab([x, y], reach) {
    const turned = this.rows.findIndex((box) => {
      const [hx, hy] = handleOf(box);
      return Math.hypot(hx - x, hy - y) <= Math.min(reach, box[3] / 3);
    });
    if (turned >= 0) return (to) => this.#turn(turned, to);
    const moved = this.#indexAt(x, y);
    if (moved < 0) return null;
    const [fromX, fromY] = this.rows[moved];
    return ([toX, toY]) => this.#move(moved, fromX + toX - x, fromY + toY - y);
  }

  /** Add a box at the point, or remove the one that is there, unless it is the last. */
  toggle([x, y]) {
    const index = this.#indexAt(x, y);
    if (index < 0) this.#rows = [...this.rows, rounded(createBoxAt(this.#scan, x, y))];
    else if (this.rows.length > 1) this.#rows = this.rows.toSpliced(index, 1);
  }

  #indexAt(x, y) {
    return this.rows.findLastIndex(([cx, cy, , dx, dy, , yaw]) => {
      const [cos, sin] = [Math.cos(yaw), Math.sin(yaw)];
      const [along, across] = [(x - cx) * cos + (y - cy) * sin, (y - cy) * cos - (x - cx) * sin];
      return Math.abs(along) < dx / 2 && Math.abs(across) < dy / 2;
    });
  }

  #move(index, x, y) {
    this.#replace(index, [x, y, floorAt(this.#scan, x, y), ...this.rows[index].slice(3)]);
  }

  #turn(index, [toX, toY]) {
    const [x, y, z, , dy, dz] = this.rows[index];
    const length = Math.max(MIN_LENGTH, 2 * Math.hypot(toX - x, toY - y));
    this.#replace(index, [x, y, z, length, dy, dz, Math.atan2(toY - y, toX - x)]);
  }

  #replace(index, box) {
    this.#rows = this.rows.with(index, rounded(box));
  }
}

/** The point at (u, v) of a box's footprint, where each runs from -0.5 to 0.5. */
export function footprintPoint([x, y, , dx, dy, , yaw], u, v) {
  const [cos, sin] = [Math.cos(yaw), Math.sin(yaw)];
  return [x + u * dx * cos - v * dy * sin, y + u * dx * sin + v * dy * cos];
}

export const handleOf = (box) => footprintPoint(box, 0.5, 0);

// To the centimetre, so that the Python text is short and still exact.
const rounded = (box) => box.map((value) => Number(value.toFixed(2)));
