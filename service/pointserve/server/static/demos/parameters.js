// The two kinds of parameter. Each has a fixed list of values, so every setting is a round number.

import { count } from "../format.js";

export const slider = (label, values, initial, format = count) => ({
  label,
  values,
  initial,
  format,
});

export const choice = (label, values) => ({ label, values, initial: values[0] });

/** The last stop leaves the attribute out of the call. */
export const cap = (label, values) =>
  slider(label, [...values, undefined], undefined, (value) => (value ? count(value) : "no cap"));
