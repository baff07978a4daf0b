// Writes points and squares straight into pixels. A canvas call for each would be too slow for a
// scan, and WebGL is often missing on the remote desktops that reach a compute server.

export class Raster {
  #pixels;
  #camera;
  #ratio;
  #size;

  /** `ratio` is device pixels per CSS pixel. */
  constructor(camera, width, height, ratio) {
    this.image = new ImageData(width, height);
    this.#pixels = new Int32Array(this.image.data.buffer);
    this.#camera = camera;
    this.#ratio = ratio;
    this.#size = { width, height };
  }

  clear() {
    this.#pixels.fill(0);
  }

  /** The given rows of [N,3] coordinates, one colour each, as dots that grow with the zoom. */
  points(xyz, rows, colours, weight = 1) {
    const size = weight * Math.min(3, Math.max(1, this.#camera.scale / 24));
    const side = Math.round(size * this.#ratio);
    const { x, y, scale, left, top } = this.#projection(side);
    for (let i = 0; i < rows.length; i++) {
      const at = 3 * rows[i];
      const column = Math.round(left + (xyz[at] - x) * scale);
      const row = Math.round(top - (xyz[at + 1] - y) * scale);
      this.#fill(column, row, column + side, row + side, colours[i]);
    }
  }

  /** Squares of `size` metres around [N,2] centres. Later ones cover earlier ones. */
  squares({ centres, size, colours }) {
    const side = size * this.#camera.scale * this.#ratio;
    const gap = side >= 4 ? Math.ceil(side / 24) : 0;
    const { x, y, scale, left, top } = this.#projection(side);
    for (let i = 0; i < colours.length; i++) {
      const fromX = left + (centres[2 * i] - x) * scale;
      const fromY = top - (centres[2 * i + 1] - y) * scale;
      const column = Math.round(fromX);
      const row = Math.round(fromY);
      const endColumn = Math.max(column + 1, Math.round(fromX + side) - gap);
      const endRow = Math.max(row + 1, Math.round(fromY + side) - gap);
      this.#fill(column, row, endColumn, endRow, colours[i]);
    }
  }

  /** (left, top) is the corner of a square of `side` pixels at the camera's (x, y). */
  #projection(side) {
    const { x, y, scale } = this.#camera;
    const [left, top] = [(this.image.width - side) / 2, (this.image.height - side) / 2];
    return { x, y, scale: scale * this.#ratio, left, top };
  }

  #fill(left, top, right, bottom, colour) {
    const { width, height } = this.#size;
    if (!(right > 0 && bottom > 0 && left < width && top < height)) return;
    const from = Math.max(left, 0) | 0;
    const to = Math.min(right, width) | 0;
    const end = Math.min(bottom, height) * width;
    for (let start = (Math.max(top, 0) * width) | 0; start < end; start += width) {
      for (let at = start + from; at < start + to; at++) this.#pixels[at] = colour;
    }
  }
}
