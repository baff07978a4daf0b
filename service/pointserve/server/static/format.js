// Numbers as people read them.

const english = (options) => new Intl.NumberFormat("en", options).format;

export const count = english({ maximumFractionDigits: 0 });
export const decimal = english({ maximumFractionDigits: 1 });

/** As Python's ".1f", which rounds an exact tie to even where toFixed rounds it up. */
export const formatMean = (value) => (value % 1 === 0.25 ? value - 0.01 : value).toFixed(1);

export const metres = (value) => `${value} m`;
export const milliseconds = (ms) => `${ms.toFixed(ms < 10 ? 2 : ms < 100 ? 1 : 0)} ms`;
export const counted = (number, one, many = `${one}s`) =>
  `${count(number)} ${number === 1 ? one : many}`;
