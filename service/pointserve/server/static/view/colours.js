// Colours, as the 32-bit pixels of an ImageData.

const pixel = ([red, green, blue]) => (0xff << 24) | (blue << 16) | (green << 8) | red;

export const css = (colour) =>
  `rgb(${colour & 255} ${(colour >> 8) & 255} ${(colour >> 16) & 255})`;

class Ramp {
  #pixels;

  constructor(stops) {
    this.stops = stops;
    this.#pixels = Int32Array.from({ length: 256 }, (_, i) => {
      const position = (i / 256) * (stops.length - 1);
      const [from, to] = stops.slice(Math.floor(position));
      return pixel(from.map((start, channel) => start + (to[channel] - start) * (position % 1)));
    });
  }

  get gradient() {
    return `linear-gradient(90deg, ${this.stops.map((stop) => css(pixel(stop))).join(", ")})`;
  }

  /** A function from a value to its colour. Values past either end take that end's. */
  over([low, high]) {
    const scale = 255 / (high - low || 1);
    return (value) => this.#pixels[Math.min(255, Math.max(0, (value - low) * scale)) | 0];
  }
}

export const RESULT = new Ramp([
  [62, 92, 214],
  [52, 160, 232],
  [69, 214, 181],
  [190, 230, 100],
  [255, 205, 96],
  [255, 128, 104],
]);
export const FADED = new Ramp(RESULT.stops.map((stop) => stop.map((value) => 8 + 0.3 * value)));
export const SCAN = new Ramp([
  [72, 87, 112],
  [158, 173, 197],
]);
export const MISSING = pixel([120, 126, 138]);

/** A colour per index, where near indices differ. */
export const distinct = (index) => RESULT.over([-0.15, 1])((index * 0.618034) % 1);
