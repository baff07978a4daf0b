// Quantiles, for choosing a view or a colour range.

const SAMPLE = 4096;
const GOLDEN = (Math.sqrt(5) - 1) / 2;

/** Estimated from a sample whose spacing is irregular, so that it cannot lock on to one ring. */
export function quantiles(length, valueAt, ...shares) {
  const pick = length <= SAMPLE ? (i) => i : (i) => Math.floor(((i * GOLDEN) % 1) * length);
  const sample = Float64Array.from({ length: Math.min(length, SAMPLE) }, (_, i) =>
    valueAt(pick(i)),
  );
  sample.sort();
  return shares.map((share) => sample[Math.round(share * (sample.length - 1))]);
}
