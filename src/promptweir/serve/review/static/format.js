// Number and date formatting.

export const formatCount = (count) => count.toLocaleString("en-US");
export const formatCompactCount = (count) => count.toLocaleString("en-US", { notation: count < 10_000 ? "standard" : "compact" });
export const formatPercent = (fraction) => `${(100 * fraction).toFixed(1)}%`;
export const formatCompactPercent = (fraction) => `${+(100 * fraction).toFixed(1)}%`;

export function formatTimestamp(timestampS, options = { dateStyle: "medium", timeStyle: "short" }) {
  return new Date(1000 * timestampS).toLocaleString([], options);
}
