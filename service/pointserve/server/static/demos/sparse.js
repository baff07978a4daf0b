// The features are (z, 1) and every tap is an identity, so each convolution sums heights and
// counts. Their ratio is a mean height, which makes the result something to look at.

import { literal } from "../api/python.js";
import { matrix } from "../api/tensor.js";
import { count, metres } from "../format.js";
import { FADED, MISSING, RESULT } from "../view/colours.js";
import { Grid, VOXEL_SIZES } from "./grid.js";
import { choice, slider } from "./parameters.js";

// Only two are used, but the Ascend kernel requires a multiple of 8.
const FINE_CHANNELS = 8;

export const sparse = {
  title: "Sparse down and up",
  operator: "sparse_inverse_conv3d",
  about:
    "A strided convolution sums heights into coarse sites. Its inverse brings them back to " +
    "exactly the fine ones.",
  parameters: {
    size: slider("Voxel size", VOXEL_SIZES, 0.6, metres),
    kernel: slider("Kernel size", [1, 2, 3, 4, 5], 3),
    stride: slider("Stride", [1, 2, 3, 4], 2),
    channels: slider("Coarse channels", [2, 4, 8, 16, 32, 64], 16),
    shown: choice("Show", ["both", "down", "up"]),
  },

  prepare(scan, { size, kernel, stride, channels, shown }) {
    const grid = new Grid(scan, [size, size, size]);
    const padding = Math.floor((kernel - 1) / 2);
    const feats = matrix("float32", scan.length, 2, (row, i) => (i ? 1 : scan.xyz[3 * row + 2]));
    const coarseCells = { stride, centre: kernel / 2 - padding };
    return {
      inputs: {
        points: { tensor: scan.points },
        feats: {
          tensor: feats,
          python: "np.column_stack([points[:, 2], np.ones(len(points))]).astype(np.float32)",
        },
        widen: identityTaps(kernel, 2, channels),
        narrow: identityTaps(kernel, channels, FINE_CHANNELS),
      },
      steps: [
        { name: "cells", op: "dynamic_voxelize", inputs: { points: "points" }, attrs: grid.attrs },
        {
          name: "voxels",
          op: "dynamic_scatter",
          inputs: { feats: "feats", coors: "cells.coors" },
          attrs: { reduce_type: "mean" },
        },
        // The batch column of zeros is added here, because Ascend's scatter takes only (z, y, x).
        { name: "z", op: "slice", inputs: { a: "voxels.voxel_coors" }, attrs: { stop: 1, axis: 1 } },
        { name: "batch", op: "subtract", inputs: { x1: "z.out", x2: "z.out" }, attrs: {} },
        {
          name: "sites",
          op: "concat",
          inputs: { x1: "batch.out", x2: "voxels.voxel_coors" },
          attrs: { axis: 1 },
        },
        {
          name: "down",
          op: "sparse_conv3d",
          inputs: {
            features: "voxels.voxel_feats",
            indices: "sites.out",
            weight: "widen",
          },
          attrs: { spatial_shape: grid.shape, stride, padding },
        },
        {
          name: "up",
          op: "sparse_inverse_conv3d",
          inputs: {
            features: "down.features",
            indices: "down.indices",
            out_indices: "sites.out",
            weight: "narrow",
          },
          attrs: { stride, padding },
        },
      ],
      outputs: {
        coarse_sites: "down.indices",
        coarse: "down.features",
        fine_sites: "voxels.voxel_coors",
        fine: "up.features",
      },
      pythonSummary: [
        'fine, coarse = result.outputs["fine"], result.outputs["coarse"]',
        "missed = np.count_nonzero(fine[:, 1] == 0)",
        "print(",
        '    f"{len(fine):,} fine sites to {len(coarse):,} coarse, and back"',
        '    + (f"; no tap reaches the {missed:,} in grey" if missed else "")',
        ")",
      ],
      scene: (outputs) => scene(scan.bulk[2], grid, coarseCells, shown, outputs),
    };
  },
};

function identityTaps(kernel, rows, columns) {
  const { data } = matrix("float32", kernel ** 3 * rows, columns, (row, i) => row % rows === i);
  const repeats = literal([kernel, kernel, kernel, 1, 1]);
  return {
    tensor: { shape: [kernel, kernel, kernel, rows, columns], data },
    python: `np.tile(np.eye(${rows}, ${columns}, dtype=np.float32), ${repeats})`,
  };
}

function scene(range, grid, coarseCells, shown, { coarse_sites, coarse, fine_sites, fine }) {
  const layers = [];
  if (shown !== "up") {
    const ramp = shown === "both" ? FADED : RESULT;
    layers.push(grid.squares(coarse_sites, byMeanHeight(coarse, ramp.over(range)), coarseCells));
  }
  if (shown !== "down")
    layers.push(grid.squares(fine_sites, byMeanHeight(fine, RESULT.over(range))));
  let missed = 0;
  for (let at = 1; at < fine.data.length; at += FINE_CHANNELS) missed += fine.data[at] === 0;
  return {
    summary:
      `${count(fine.shape[0])} fine sites to ${count(coarse.shape[0])} coarse, and back` +
      (missed ? `; no tap reaches the ${count(missed)} in grey` : ""),
    legend: { label: "mean z of the top site, m", range },
    hidesScan: true,
    paint: (raster) => layers.forEach((layer) => raster.squares(layer)),
  };
}

function byMeanHeight({ shape: [, channels], data }, colour) {
  return (site) => {
    const summed = data[site * channels + 1];
    return summed ? colour(data[site * channels] / summed) : MISSING;
  };
}
