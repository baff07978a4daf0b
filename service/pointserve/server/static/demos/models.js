// A demonstration for each served model. It sends the scan, and draws the output `boxes`.

import { matrix } from "../api/tensor.js";
import { footprintPoint } from "../scan/boxes.js";
import { css, RESULT } from "../view/colours.js";

const CORNERS = [
  [-0.5, -0.5],
  [0.5, -0.5],
  [0.5, 0.5],
  [-0.5, 0.5],
];
const SCORE_RANGE = [0, 1];

/** `model` is an entry of GET /v1/models. */
export function createModelDemo(model) {
  const formatTensors = (tensors) =>
    tensors.map(({ name, shape }) => `${name} [${shape?.join(", ") ?? "..."}]`).join(", ");
  return {
    title: model.name,
    operator: "served model",
    about:
      `Takes ${formatTensors(model.inputs)}, and returns ${formatTensors(model.outputs)}. ` +
      "Columns after x, y and z are sent as 0. The service selects the backends.",
    parameters: {},
    prepare: (scan) => prepareCall(model, scan),
  };
}

function prepareCall({ name, inputs, outputs }, scan) {
  const [input] = inputs;
  const outputNames = ["boxes", "scores"].filter((key) => outputs.some((o) => o.name === key));
  if (inputs.length !== 1 || !acceptsPoints(input) || !outputNames.includes("boxes")) {
    throw new Error(
      `${name} cannot be drawn: that needs one float input [-1, 3 or more] and the output boxes.`,
    );
  }
  const columnCount = Math.max(input.shape[1], 3);
  const tensor = matrix(input.dtype, scan.length, columnCount, (row, column) =>
    column < 3 ? scan.xyz[3 * row + column] : 0,
  );
  const padded = columnCount > 3 ? `np.pad(points, [(0, 0), (0, ${columnCount - 3})])` : "points";
  return {
    model: name,
    inputs: { [input.name]: { tensor, python: `${padded}.astype("${input.dtype}")` } },
    outputs: Object.fromEntries(outputNames.map((key) => [key, key])),
    pythonSummary: ['box_count = len(result.outputs["boxes"])', 'print(f"Boxes: {box_count}")'],
    scene: createScene,
  };
}

function acceptsPoints({ dtype, shape }) {
  const hasColumns = shape.length === 2 && (shape[1] === -1 || shape[1] >= 3);
  return ["float32", "float64"].includes(dtype) && hasColumns && shape[0] === -1;
}

function createScene({ boxes, scores }) {
  const [boxCount, columnCount] = boxes.shape;
  if (boxes.shape.length !== 2 || columnCount < 7) {
    throw new Error(`boxes has shape [${boxes.shape}]; expected [N, 7 or more].`);
  }
  const getColor = RESULT.over(SCORE_RANGE);
  const footprints = Array.from({ length: boxCount }, (_, row) => {
    const box = boxes.data.subarray(row * columnCount);
    const corners = CORNERS.map((corner) => footprintPoint(box, ...corner));
    return { corners, color: css(getColor(scores?.data[row] ?? 1)) };
  });
  return {
    summary: `Boxes: ${boxCount}`,
    legend: scores && { label: "score", range: SCORE_RANGE },
    annotate(pen) {
      for (const { corners, color } of footprints) {
        pen.polygon(corners, { fill: color, opacity: 0.4 });
        pen.polygon(corners, { stroke: color });
      }
    },
  };
}
