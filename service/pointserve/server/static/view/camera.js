// Between metres and CSS pixels: x runs right and y up. Doubles keep map coordinates exact.

const SCALES = [0.001, 2000];

export class Camera {
  x = 0;
  y = 0;
  /** Pixels per metre. */
  scale = 10;
  width = 1;
  height = 1;

  toScreen([x, y]) {
    return [
      this.width / 2 + (x - this.x) * this.scale,
      this.height / 2 - (y - this.y) * this.scale,
    ];
  }

  toWorld([left, top]) {
    return [
      this.x + (left - this.width / 2) / this.scale,
      this.y - (top - this.height / 2) / this.scale,
    ];
  }

  fit([[left, right], [bottom, top]]) {
    [this.x, this.y] = [(left + right) / 2, (bottom + top) / 2];
    const margin = 6;
    this.#setScale(
      Math.min(this.width / (right - left + margin), this.height / (top - bottom + margin)),
    );
  }

  pan(right, down) {
    this.x -= right / this.scale;
    this.y += down / this.scale;
  }

  /** The point under `anchor` stays where it is. */
  zoom(factor, anchor = [this.width / 2, this.height / 2]) {
    const held = this.toWorld(anchor);
    this.#setScale(this.scale * factor);
    const [left, top] = this.toScreen(held);
    this.pan(anchor[0] - left, anchor[1] - top);
  }

  #setScale(scale) {
    this.scale = Math.min(SCALES[1], Math.max(SCALES[0], scale));
  }
}
