// Draws the few shapes that lie over the points, from coordinates in metres.

export class Pen {
  #context;
  #camera;

  constructor(context, camera) {
    this.#context = context;
    this.#camera = camera;
  }

  polygon(corners, style) {
    this.#context.beginPath();
    for (const corner of corners) this.#context.lineTo(...this.#camera.toScreen(corner));
    this.#context.closePath();
    this.#finish(style);
  }

  /** The radius is `metres` plus `pixels`. */
  circle(centre, { metres = 0, pixels = 0, ...style }) {
    const radius = metres * this.#camera.scale + pixels;
    this.#context.beginPath();
    this.#context.arc(...this.#camera.toScreen(centre), radius, 0, 2 * Math.PI);
    this.#finish(style);
  }

  #finish({ fill, stroke, opacity = 1 }) {
    const context = this.#context;
    context.globalAlpha = opacity;
    if (fill) Object.assign(context, { fillStyle: fill }).fill();
    if (stroke) Object.assign(context, { strokeStyle: stroke }).stroke();
    context.globalAlpha = 1;
  }
}
