import { count, counted, formatMean, metres } from "../format.js";
import { RESULT } from "../view/colours.js";
import { Grid, VOXEL_SIZES } from "./grid.js";
import { choice, slider } from "./parameters.js";

export const voxels = {
  title: "Voxels",
  operator: "dynamic_scatter",
  about:
    "Gives each point its cell, then reduces the points of each cell to one row. " +
    "Tall cells are pillars.",
  parameters: {
    width: slider("Voxel width", VOXEL_SIZES, 0.3, metres),
    height: slider("Voxel height", [0.1, 0.2, 0.4, 0.8, 2, 4, 8, 16], 0.4, metres),
    reduction: choice("Reduction", ["mean", "max"]),
    colouring: choice("Colour by", ["height", "points"]),
  },

  prepare(scan, values) {
    const grid = new Grid(scan, [values.width, values.width, values.height]);
    return {
      inputs: { points: { tensor: scan.points } },
      steps: [
        { name: "cells", op: "dynamic_voxelize", inputs: { points: "points" }, attrs: grid.attrs },
        {
          name: "voxels",
          op: "dynamic_scatter",
          inputs: { feats: "points", coors: "cells.coors" },
          attrs: { reduce_type: values.reduction },
        },
      ],
      outputs: { feats: "voxels.voxel_feats", coors: "voxels.voxel_coors", sizes: "voxels.count" },
      pythonSummary: [
        'sizes = result.outputs["sizes"]',
        "outside = np.isfinite(points).all(axis=1).sum() - sizes.sum()",
        "print(",
        '    f"{len(sizes):,} voxels; points in each: {sizes.mean():.1f} on average, "',
        '    f"{sizes.max():,} at most"',
        `    + (f"; {outside:,} point{'s' * int(outside > 1)} out of range" if outside else "")`,
        ")",
      ],
      scene: (outputs) => scene(scan, grid, values, outputs),
    };
  },
};

function scene(scan, grid, { reduction, colouring }, { feats, coors, sizes }) {
  const fullest = sizes.data.reduce((most, size) => Math.max(most, size), 0);
  let legend, colourAt;
  if (colouring === "height") {
    const colour = RESULT.over(scan.bulk[2]);
    legend = { label: `${reduction} z of the top voxel, m`, range: scan.bulk[2] };
    colourAt = (voxel) => colour(feats.data[3 * voxel + 2]);
  } else {
    const colour = RESULT.over([0, Math.log(fullest)]);
    legend = { label: "points in the top voxel, log scale", range: [1, fullest] };
    colourAt = (voxel) => colour(Math.log(sizes.data[voxel]));
  }
  const squares = grid.squares(coors, colourAt);
  const length = coors.shape[0];
  const held = sizes.data.reduce((sum, size) => sum + size, 0);
  const strays = scan.finiteRows.length - held;
  return {
    summary:
      `${count(length)} voxels; points in each: ${formatMean(held / length)} on average, ` +
      `${count(fullest)} at most` +
      (strays ? `; ${counted(strays, "point")} out of range` : ""),
    legend,
    hidesScan: true,
    paint: (raster) => raster.squares(squares),
  };
}
