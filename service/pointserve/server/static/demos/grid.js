// A voxel grid over a whole scan: its attributes, and where its cells lie.

export const VOXEL_SIZES = [0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1, 1.5, 2];

// Metres past the bulk of the points. Some drivers write a huge number for a ray with no return.
const REACH = 10_000;

export class Grid {
  /** `size` is (x, y, z). The range is whole metres, with a cell to spare past the last point. */
  constructor(scan, size) {
    this.size = size;
    this.low = scan.bounds.map(([low], axis) =>
      Math.floor(Math.max(low, scan.bulk[axis][0] - REACH)),
    );
    this.high = scan.bounds.map(
      ([, high], axis) => Math.floor(Math.min(high, scan.bulk[axis][1] + REACH) + size[axis]) + 1,
    );
  }

  /** For dynamic_voxelize. */
  get attrs() {
    return { voxel_size: this.size, coors_range: [...this.low, ...this.high] };
  }

  /** In the order of a voxel's coordinates: (z, y, x). */
  get shape() {
    return [2, 1, 0].map((axis) => Math.ceil((this.high[axis] - this.low[axis]) / this.size[axis]));
  }

  /**
   * The sites in `coors`, whose last two columns are y and x, for Raster.squares. They come in
   * ascending z, so the top one shows. Site c is centred at cell `c * stride + centre`.
   */
  squares(coors, colourAt, { stride = 1, centre = 0.5 } = {}) {
    const [length, columns] = coors.shape;
    const centres = new Float64Array(2 * length);
    const colours = new Int32Array(length);
    for (let site = 0; site < length; site++) {
      for (let axis = 0; axis < 2; axis++) {
        const cell = coors.data[(site + 1) * columns - 1 - axis];
        centres[2 * site + axis] = this.low[axis] + (cell * stride + centre) * this.size[axis];
      }
      colours[site] = colourAt(site);
    }
    return { centres, colours, size: stride * this.size[0] };
  }
}
