// Formatting of numbers for display.

export const formatCount = (count) => count.toLocaleString("en");

export function formatSize(bytes) {
  if (bytes >= 1e9) return `${(bytes / 1e9).toFixed(1)} GB`;
  return bytes >= 1e6 ? `${Math.round(bytes / 1e6)} MB` : `${Math.round(bytes / 1e3)} kB`;
}

export function formatRate(tokensPerSecond) {
  const precision = tokensPerSecond < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 };
  return `${tokensPerSecond.toLocaleString("en", precision)} tokens/s`;
}

export const joinFields = (...fields) => fields.filter(Boolean).join(" · ");
