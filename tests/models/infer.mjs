// Calls the served detector with binary tensors, and prints its boxes. Usage: infer.mjs URL KEY

const [url, key] = process.argv.slice(2);
const points = new Float32Array([-8, -4, 0, 1, 16, 12, 4, 1]);
const parameters = { binary_data_size: points.byteLength };
const header = Buffer.from(JSON.stringify({
  inputs: [{ name: "points", datatype: "FP32", shape: [2, 4], parameters }],
  outputs: [{ name: "boxes", parameters: { binary_data: true } }],
}));
const response = await fetch(`${url}/v2/models/detector/infer`, {
  method: "POST",
  headers: { authorization: `Bearer ${key}`, "inference-header-content-length": header.length },
  body: new Blob([header, points]),
});
const offset = Number(response.headers.get("inference-header-content-length"));
console.log(JSON.stringify([...new Float32Array((await response.arrayBuffer()).slice(offset))]));
