// The metric grid behind the points, and the bar that says how large its squares are.

import { metres } from "../format.js";

const MIN_PIXELS = 56;

/** The smallest of 1, 2, 5, 10, 20... metres that is wide enough on screen. */
function spacing({ scale }) {
  const exponent = Math.floor(Math.log10(MIN_PIXELS / scale));
  const steps = [1, 2, 5, 10].map((digit) => Number(`${digit}e${exponent}`));
  return steps.find((step) => step * scale >= MIN_PIXELS) ?? steps.at(-1);
}

export function drawGrid(context, camera) {
  const step = spacing(camera);
  const pixels = step * camera.scale;
  const [left, top] = camera.toScreen([camera.x - (camera.x % step), camera.y - (camera.y % step)]);
  context.save();
  context.globalCompositeOperation = "destination-over";
  context.fillStyle = "#131a25";
  for (let x = left % pixels; x < camera.width; x += pixels) {
    context.fillRect(Math.round(x), 0, 1, camera.height);
  }
  for (let y = top % pixels; y < camera.height; y += pixels) {
    context.fillRect(0, Math.round(y), camera.width, 1);
  }
  context.restore();
}

export function drawScaleBar(context, camera) {
  const step = spacing(camera);
  const [left, bottom, length] = [20, camera.height - 20, step * camera.scale];
  context.fillStyle = "#10151ee6";
  context.beginPath();
  context.roundRect(left - 8, bottom - 24, length + 16, 32, 8);
  context.fill();
  context.fillStyle = "#93a1b5";
  context.fillRect(left, bottom - 2, length, 2);
  context.font = "11px Inter, system-ui, sans-serif";
  context.fillText(metres(step), left, bottom - 8);
}
