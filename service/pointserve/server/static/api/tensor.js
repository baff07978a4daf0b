// A tensor is {shape, data}, where data is a typed array in C order.

const ARRAYS = { float32: Float32Array, float64: Float64Array, int32: Int32Array };

function dtypeOf({ data }) {
  return Object.keys(ARRAYS).find((name) => data instanceof ARRAYS[name]);
}

/** A [rows, columns] tensor of `valueAt(row, column)`. */
export function matrix(dtype, rows, columns, valueAt) {
  const data = new ARRAYS[dtype](rows * columns);
  for (let row = 0, at = 0; row < rows; row++) {
    for (let column = 0; column < columns; column++) data[at++] = valueAt(row, column);
  }
  return { shape: [rows, columns], data };
}

export function toWire(tensor) {
  const { buffer, byteOffset, byteLength } = tensor.data;
  const data = new Uint8Array(buffer, byteOffset, byteLength);
  return { dtype: dtypeOf(tensor), shape: tensor.shape, data };
}

export function fromWire({ dtype, shape, data }) {
  return { shape, data: new ARRAYS[dtype](data.slice().buffer) };
}
