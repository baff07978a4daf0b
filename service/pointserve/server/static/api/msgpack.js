// The part of msgpack that the service speaks: everything but extension types.

/** The bytes of `message`. A Uint8Array becomes `bin`; undefined entries are left out. */
export function encode(message) {
  const parts = [...partsOf(message)];
  const bytes = new Uint8Array(parts.reduce((size, part) => size + part.length, 0));
  let at = 0;
  for (const part of parts) {
    bytes.set(part, at);
    at += part.length;
  }
  return bytes;
}

// Always the 32-bit forms: next to a scan, the short ones save nothing.
function* partsOf(value) {
  if (value === null) {
    yield [0xc0];
  } else if (typeof value === "boolean") {
    yield [value ? 0xc3 : 0xc2];
  } else if (typeof value === "number") {
    yield value === (value | 0) ? tagged(0xd2, value) : tagged(0xcb, value, "setFloat64", 8);
  } else if (typeof value === "string") {
    const text = new TextEncoder().encode(value);
    yield* [tagged(0xdb, text.length), text];
  } else if (value instanceof Uint8Array) {
    yield* [tagged(0xc6, value.length), value];
  } else if (Array.isArray(value)) {
    yield tagged(0xdd, value.length);
    for (const item of value) yield* partsOf(item);
  } else {
    const entries = Object.entries(value).filter(([, item]) => item !== undefined);
    yield tagged(0xdf, entries.length);
    for (const item of entries.flat()) yield* partsOf(item);
  }
}

function tagged(tag, number, setter = "setInt32", size = 4) {
  const bytes = new Uint8Array(1 + size);
  bytes[0] = tag;
  new DataView(bytes.buffer)[setter](1, number);
  return bytes;
}

/** The value in an ArrayBuffer. `bin` becomes a Uint8Array that views it. */
export function decode(buffer) {
  const view = new DataView(buffer);
  let at = 0;

  const skip = (size) => (at += size) - size;
  const number = (type, size) => Number(view[`get${type}${8 * size}`](skip(size)));
  const uint = (size) => number(size === 8 ? "BigUint" : "Uint", size);
  const int = (size) => number(size === 8 ? "BigInt" : "Int", size);
  const bin = (size) => new Uint8Array(buffer, skip(size), size);
  const text = (size) => new TextDecoder().decode(bin(size));
  const list = (length) => Array.from({ length }, value);
  const map = (length) => Object.fromEntries(Array.from({ length }, () => list(2)));

  function value() {
    const tag = uint(1);
    if (tag < 0x80) return tag;
    if (tag < 0x90) return map(tag - 0x80);
    if (tag < 0xa0) return list(tag - 0x90);
    if (tag < 0xc0) return text(tag - 0xa0);
    if (tag >= 0xe0) return tag - 0x100;
    if (tag >= 0xde) return map(uint(2 << (tag - 0xde)));
    if (tag >= 0xdc) return list(uint(2 << (tag - 0xdc)));
    if (tag >= 0xd9) return text(uint(1 << (tag - 0xd9)));
    if (tag >= 0xd0 && tag <= 0xd3) return int(1 << (tag - 0xd0));
    if (tag >= 0xcc && tag <= 0xcf) return uint(1 << (tag - 0xcc));
    if (tag === 0xca || tag === 0xcb) return number("Float", 4 << (tag - 0xca));
    if (tag >= 0xc4 && tag <= 0xc6) return bin(uint(1 << (tag - 0xc4)));
    if (tag === 0xc2 || tag === 0xc3) return tag === 0xc3;
    if (tag === 0xc0) return null;
    throw new Error(`The reply has the unexpected msgpack type 0x${tag.toString(16)}.`);
  }

  return value();
}
