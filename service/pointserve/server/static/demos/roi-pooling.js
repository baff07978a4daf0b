import { matrix } from "../api/tensor.js";
import { count, counted } from "../format.js";
import { footprintPoint, handleOf } from "../scan/boxes.js";
import { css, RESULT } from "../view/colours.js";
import { cap, choice, slider } from "./parameters.js";

export const roiPooling = {
  title: "RoI pooling",
  operator: "roiaware_pool3d",
  about:
    "Pools the points of each box into a fixed grid. Drag a box to move it, and its dot to turn " +
    "and stretch it. Double-click to add or remove one.",
  editsBoxes: true,
  parameters: {
    side: slider("Cells per side", [1, 2, 3, 4, 6, 8, 10, 12, 14, 16], 6),
    slots: cap("Slots per cell", [2, 4, 8, 16, 32, 64, 128]),
    mode: choice("Pooling", ["max", "avg"]),
  },

  prepare(scan, { side, slots, mode }, boxes) {
    const { rows } = boxes;
    const rois = matrix("float64", rows.length, 7, (row, column) => rows[row][column]);
    const python = ["np.array([", ...rows.map((box) => `    [${box.join(", ")}],`), "])"].join(
      "\n",
    );
    return {
      inputs: { points: { tensor: scan.points }, boxes: { tensor: rois, python } },
      steps: [
        {
          name: "pool",
          op: "roiaware_pool3d",
          inputs: { rois: "boxes", pts: "points", pts_feature: "points" },
          attrs: { out_size: side, max_pts_per_voxel: slots, mode },
        },
      ],
      outputs: { pooled: "pool.pooled" },
      pythonSummary: [
        "filled = np.count_nonzero(result.pooled.any(axis=4))",
        `print(f"{filled:,} ${describeCells(rows.length, side)}")`,
      ],
      scene: ({ pooled }) => scene(rows, boxes, side, mode, pooled),
    };
  },
};

const describeCells = (boxCount, side) =>
  `of ${counted(boxCount * side ** 3, "cell")} filled in ${counted(boxCount, "box", "boxes")}`;

/** The cells lie where the boxes were when they were sent; the outlines follow the pointer. */
function scene(sent, boxes, side, mode, pooled) {
  const range = [0, Math.max(...sent.map((box) => box[5]))];
  const colour = RESULT.over(range);
  const topCells = new Map();
  let filled = 0;
  for (let cell = 0; 3 * cell < pooled.data.length; cell++) {
    const xyz = pooled.data.subarray(3 * cell, 3 * cell + 3);
    if (xyz.every((value) => value === 0)) continue;
    filled++;
    topCells.set(Math.floor(cell / side), xyz[2]);
  }
  const tiles = Array.from(topCells, ([column, z]) => {
    const box = sent[Math.floor(column / side ** 2)];
    const [u, v] = [Math.floor(column / side) % side, column % side].map((i) => i / side - 0.5);
    return { corners: square(box, u, v, 1 / side), fill: css(colour(z - box[2])) };
  });
  return {
    summary: `${count(filled)} ${describeCells(sent.length, side)}`,
    getCorners: () => boxes.rows.flatMap((box) => square(box, -0.5, -0.5, 1)),
    legend: { label: `${mode} height in the box, m`, range },
    annotate(pen) {
      for (const { corners, fill } of tiles) pen.polygon(corners, { fill, opacity: 0.85 });
      for (const box of boxes.rows) {
        pen.polygon(square(box, -0.5, -0.5, 1), { stroke: "#e4eaf3" });
        pen.circle(handleOf(box), { pixels: 3, fill: "white" });
      }
    },
  };
}

function square(box, u, v, size) {
  const corners = [
    [u, v],
    [u + size, v],
    [u + size, v + size],
    [u, v + size],
  ];
  return corners.map((corner) => footprintPoint(box, ...corner));
}
