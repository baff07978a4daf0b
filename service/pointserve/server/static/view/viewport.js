// The bird's-eye view: a scan, and a scene over it.
// A scene may have paint(raster), annotate(pen) and getCorners(), which Fit keeps in view.
// With `hidesScan`, only it is drawn.

import { Camera } from "./camera.js";
import { SCAN } from "./colours.js";
import { drawGrid, drawScaleBar } from "./graticule.js";
import { Pen } from "./pen.js";
import { Raster } from "./raster.js";

// A point is an outlier if it is this many times the size of the bulk away from it.
const OUTLIER_SPANS = 3;

export class Viewport {
  camera = new Camera();
  #raster;
  #ratio;
  #scan;
  #shades;
  #scene = {};
  #frame = 0;
  /** What the camera is fitted to: "bulk" or "all" of the points, or null once the user moves it. */
  #fitMode = null;

  constructor(canvas) {
    this.canvas = canvas;
    this.#resize();
    new ResizeObserver(() => this.#resize()).observe(canvas);
  }

  showScan(scan) {
    const shade = SCAN.over(scan.bulk[2]);
    this.#scan = scan;
    this.#shades = scan.finiteRows.map((row) => shade(scan.xyz[3 * row + 2]));
    this.fit("bulk");
  }

  showScene(scene) {
    const gainsCorners = scene.getCorners && !this.#scene.getCorners;
    this.#scene = scene;
    if (gainsCorners && this.#fitMode) this.fit(this.#fitMode);
    this.redraw();
  }

  fit(mode = "all") {
    this.#fitMode = mode;
    if (this.#scan) this.camera.fit([0, 1].map((axis) => this.#getVisibleRange(axis)));
    this.redraw();
  }

  /** Return the range of the scene's corners and of the points that the fit mode includes. */
  #getVisibleRange(axis) {
    const { bounds, bulk } = this.#scan;
    const spanCount = this.#fitMode === "all" ? OUTLIER_SPANS : 0;
    const maxDistance = spanCount * Math.max(...bulk.map(([low, high]) => high - low));
    const ends = bounds[axis].map((end, side) =>
      Math.abs(end - bulk[axis][side]) <= maxDistance ? end : bulk[axis][side],
    );
    const values = [...ends, ...(this.#scene.getCorners?.() ?? []).map((corner) => corner[axis])];
    return [Math.min(...values), Math.max(...values)];
  }

  zoom(factor, anchor) {
    this.#fitMode = null;
    this.camera.zoom(factor, anchor);
    this.redraw();
  }

  pan(right, down) {
    this.#fitMode = null;
    this.camera.pan(right, down);
    this.redraw();
  }

  /** At most once per frame, however often it is asked for. */
  redraw() {
    this.#frame ||= requestAnimationFrame(() => {
      this.#frame = 0;
      this.#draw();
    });
  }

  #resize() {
    const { canvas, camera } = this;
    this.#ratio = Math.min(devicePixelRatio, 2);
    [camera.width, camera.height] = [canvas.clientWidth || 1, canvas.clientHeight || 1];
    canvas.width = Math.ceil(camera.width * this.#ratio);
    canvas.height = Math.ceil(camera.height * this.#ratio);
    this.#raster = new Raster(camera, canvas.width, canvas.height, this.#ratio);
    if (this.#fitMode) this.fit(this.#fitMode);
    this.#draw();
  }

  #draw() {
    const [raster, scan, scene] = [this.#raster, this.#scan, this.#scene];
    raster.clear();
    if (scan && !scene.hidesScan) raster.points(scan.xyz, scan.finiteRows, this.#shades);
    scene.paint?.(raster);

    const context = this.canvas.getContext("2d");
    context.putImageData(raster.image, 0, 0);
    context.setTransform(this.#ratio, 0, 0, this.#ratio, 0, 0);
    drawGrid(context, this.camera);
    scene.annotate?.(new Pen(context, this.camera));
    drawScaleBar(context, this.camera);
  }
}
