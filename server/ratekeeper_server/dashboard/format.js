// Numbers, times and names as people read them.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 2 }).format;
export const limitName = ({ domain, limit }) => `${domain}/${limit}`;

function percent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  if (!share) return "0%";
  return share < 0.1 ? "<0.1%" : `${share.toFixed(1)}%`;
}

export const refusedShare = (allowed, refused) => percent(refused, allowed + refused);

/** Such as `0.4s`, `5m 3s` or `2d 1h`. */
export function duration(seconds) {
  if (seconds < 10) return `${Math.ceil(seconds * 10) / 10}s`;
  const whole = Math.round(seconds);
  const parts = [[whole / 86400, "d"], [(whole / 3600) % 24, "h"], [(whole / 60) % 60, "m"], [whole % 60, "s"]];
  const first = parts.findIndex(([amount]) => amount >= 1);
  return parts
    .slice(first, first + 2)
    .filter(([amount]) => amount >= 1)
    .map(([amount, unit]) => Math.floor(amount) + unit)
    .join(" ");
}

export const clock = (unix) => new Date(unix * 1000).toLocaleTimeString("en-GB");
export const moment = (unix) =>
  new Date(unix * 1000).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
