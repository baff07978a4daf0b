// Car-sized boxes for a scan that has no labels. This finds low clusters; it is no detector.

import { quantiles } from "../statistics.js";

const CAR = [4.6, 2.2, 1.8];
const CELL = 2;
const SPACING = 6;
const BOXES = 10;
const SAMPLE = 100_000;
// Metres above the ground.
const CLEARANCE = 0.2;
const BODY = [0.4, 2];

export function placeBoxes(scan) {
  const cells = [...cellsOf(scan).values()].map((points) => {
    const ground = groundOf(points);
    const isTall = points.some(([, , z]) => z > ground + BODY[1] + 0.3);
    return { centre: points[0], score: isTall ? 0 : bodyOf(points, ground).length };
  });
  const boxes = [];
  for (const { centre, score } of cells.sort((a, b) => b.score - a.score)) {
    if (boxes.length === BOXES || (boxes.length && !score)) break;
    const isFree = boxes.every(([x, y]) => Math.hypot(x - centre[0], y - centre[1]) > SPACING);
    if (isFree) boxes.push(boxAround(scan, ...centre));
  }
  return boxes;
}

/** Return a box on the ground at (x, y), aligned with the nearby points. */
export function createBoxAt(scan, x, y) {
  return [x, y, floorAt(scan, x, y), ...CAR, boxAround(scan, x, y).at(-1)];
}

/** A box on the ground, centred on and turned along whatever stands near (x, y). */
function boxAround(scan, x, y) {
  const nearby = pointsNear(scan, x, y);
  const body = bodyOf(nearby, groundOf(nearby));
  const mean = (of) => body.reduce((sum, point) => sum + of(point), 0) / body.length;
  if (!body.length) return [x, y, floorAt(scan, x, y), ...CAR, 0];
  const [cx, cy] = [mean(([px]) => px), mean(([, py]) => py)];
  const covariance = mean(([px, py]) => (px - cx) * (py - cy));
  const elongation = mean(([px, py]) => (px - cx) ** 2 - (py - cy) ** 2);
  return [cx, cy, floorAt(scan, cx, cy), ...CAR, Math.atan2(2 * covariance, elongation) / 2];
}

/** Where the bottom face of a box at (x, y) belongs: just clear of the road. */
export function floorAt(scan, x, y) {
  const nearby = pointsNear(scan, x, y);
  if (!nearby.length) return scan.bulk[2][0];
  const ground = groundOf(nearby);
  return ground + (bodyOf(nearby, ground).length ? CLEARANCE : -CLEARANCE);
}

const groundOf = (points) => quantiles(points.length, (i) => points[i][2], 0.02)[0];

const bodyOf = (points, ground) =>
  points.filter(([, , z]) => z > ground + BODY[0] && z < ground + BODY[1]);

function pointsNear({ xyz, finiteRows }, x, y) {
  const [points, reach] = [[], 0.6 * CAR[0]];
  for (const row of finiteRows) {
    const [dx, dy] = [xyz[3 * row] - x, xyz[3 * row + 1] - y];
    if (dx * dx + dy * dy < reach * reach) points.push(pointAt(xyz, row));
  }
  return points;
}

function cellsOf({ xyz, finiteRows }) {
  const cells = new Map();
  for (let i = 0; i < finiteRows.length; i += Math.ceil(finiteRows.length / SAMPLE)) {
    const point = pointAt(xyz, finiteRows[i]);
    const key = `${Math.floor(point[0] / CELL)} ${Math.floor(point[1] / CELL)}`;
    if (!cells.has(key)) cells.set(key, []);
    cells.get(key).push(point);
  }
  return cells;
}

const pointAt = (xyz, row) => [xyz[3 * row], xyz[3 * row + 1], xyz[3 * row + 2]];
