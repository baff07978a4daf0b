import { matrix } from "../api/tensor.js";
import { count, counted, formatMean, metres } from "../format.js";
import { css, distinct } from "../view/colours.js";
import { cap, slider } from "./parameters.js";

export const neighbours = {
  title: "Neighbours",
  operator: "radius",
  about:
    "Finds the points within a radius of each query. A cap keeps the lowest indices, " +
    "not the nearest points.",
  parameters: {
    radius: slider("Radius", [0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1, 1.2, 1.6, 2], 1, metres),
    queries: slider("Queries, at most", [16, 32, 64, 128, 256, 512, 1024], 128),
    most: cap("Neighbours per query", [8, 16, 32, 64, 128, 256, 512]),
  },

  prepare(scan, { radius, queries: wanted, most }) {
    const step = Math.ceil(scan.length / wanted);
    const length = Math.ceil(scan.length / step);
    const queries = matrix(scan.dtype, length, 3, (row, axis) => scan.xyz[3 * row * step + axis]);
    return {
      inputs: {
        points: { tensor: scan.points },
        queries: { tensor: queries, python: `points[::${step}]` },
      },
      steps: [
        {
          name: "near",
          op: "radius",
          inputs: { x: "points", y: "queries" },
          attrs: { r: radius, max_num_neighbors: most },
        },
      ],
      outputs: { edges: "near.edges" },
      pythonSummary: [
        "edge_count = result.edges.shape[1]",
        `print(f"{edge_count:,} edges from ${counted(length, "query", "queries")}, ` +
          `{edge_count / ${length}:.1f} each")`,
      ],
      scene: ({ edges }) => scene(scan, queries, radius, edges),
    };
  },
};

function scene(scan, queries, radius, edges) {
  const [length, found] = [queries.shape[0], edges.shape[1]];
  const palette = Int32Array.from({ length }, (_, query) => distinct(query));

  // A point is drawn once, however many queries reach it.
  const colourOf = new Int32Array(scan.length);
  for (let i = 0; i < found; i++) colourOf[edges.data[found + i]] = palette[edges.data[i]];
  const rows = scan.finiteRows.filter((row) => colourOf[row]);
  const colours = rows.map((row) => colourOf[row]);

  return {
    summary:
      `${count(found)} edges from ${counted(length, "query", "queries")}, ` +
      `${formatMean(found / length)} each`,
    paint: (raster) => raster.points(scan.xyz, rows, colours, 1.3),
    annotate(pen) {
      palette.forEach((colour, query) => {
        const centre = queries.data.subarray(3 * query, 3 * query + 2);
        pen.circle(centre, { metres: radius, stroke: css(colour), opacity: 0.55 });
        pen.circle(centre, { pixels: 1.5, fill: "white" });
      });
    },
  };
}
