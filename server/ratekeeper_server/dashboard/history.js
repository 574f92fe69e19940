// The last five minutes of traffic, second by second, and sums over it.

const KEPT = 300;
// An instance may report a second late, so the newest ones are asked for again.
const UNSETTLED = 5;
const seconds = new Map();
let end = 0;

export const since = () => Math.max(0, end - UNSETTLED);

export function record(overview) {
  for (const second of overview.seconds) seconds.set(second.at, second);
  end = overview.seconds.at(-1)?.at ?? (end || Math.floor(overview.now) - 1);
  for (const at of seconds.keys()) if (at <= end - KEPT || at > end) seconds.delete(at);
}

const noCounts = () => ({ allowed: 0, refused: 0, shadow: 0 });
const lastMinute = () => [...seconds.values()].filter(({ at }) => at > end - 60);

export const isSame = (one, other) => one.domain === other?.domain && one.limit === other?.limit;

function add(sum, counts) {
  sum.allowed += counts.allowed;
  sum.refused += counts.refused;
  sum.shadow += counts.shadow;
  return sum;
}

function sum(limits, only) {
  return limits.filter((each) => !only || isSame(each, only)).reduce(add, noCounts());
}

/** Columns of time, allowed, refused and shadow, for one limit or (with null) for all. */
export function series(only) {
  const start = Math.min(end - 59, ...seconds.keys());
  const times = Array.from({ length: end - start + 1 }, (_, index) => start + index);
  // A second that nobody reported is a gap, not a zero.
  const sums = times.map((at) => (seconds.has(at) ? sum(seconds.get(at).limits, only) : {}));
  const column = (name) => sums.map((each) => each[name] ?? null);
  return [times, column("allowed"), column("refused"), column("shadow")];
}

/** The last minute's counts. Those that belong to no limit are left out for a single one. */
export function totals(only) {
  const minute = lastMinute();
  const counts = sum(minute.flatMap(({ limits }) => limits), only);
  for (const name of only ? [] : ["unmatched", "degraded", "unavailable"]) {
    counts[name] = minute.reduce((total, second) => total + second[name], 0);
  }
  return counts;
}

/** The last minute's counts for each limit, the most refused first. */
export function byLimit() {
  const found = new Map();
  for (const counts of lastMinute().flatMap(({ limits }) => limits)) {
    const { domain, limit } = counts;
    const id = JSON.stringify([domain, limit]);
    found.set(id, add(found.get(id) ?? { domain, limit, ...noCounts() }, counts));
  }
  return [...found.values()].sort((a, b) => b.refused - a.refused || b.allowed - a.allowed);
}
