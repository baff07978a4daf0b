// A demonstration has a title, the operator that it features, a sentence about it, its
// parameters, and prepare(scan, values, boxes). That gives the call to make (see api/client.js)
// with scene(outputs), which turns the reply into a summary, a legend and a drawing,
// and pythonSummary, the lines that print the same summary from the program's `result`.

import { neighbours } from "./neighbours.js";
import { roiPooling } from "./roi-pooling.js";
import { sparse } from "./sparse.js";
import { voxels } from "./voxels.js";

export const DEMOS = [neighbours, voxels, roiPooling, sparse];
