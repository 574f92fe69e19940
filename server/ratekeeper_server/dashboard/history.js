// The last five minutes of traffic, second by second, and sums over it.

const KEPT = 300;
// An instance may report a second late, so the newest ones are asked for again.
const UNSETTLED = 5;
const seconds = new Map();
let end = 0;

export const since = () => Math.max(0, end - UNSETTLED);

export function record(overview) {
  for (const second of overview.seconds) seconds.set(second.at, { ...second, limits: second.limits.map(named) });
  end = overview.seconds.at(-1)?.at ?? (end || Math.floor(overview.now) - 1);
  for (const at of seconds.keys()) if (at <= end - KEPT || at > end) seconds.delete(at);
}

const named = ([domain, limit, allowed, refused, shadow]) => ({ domain, limit, allowed, refused, shadow });
const lastMinute = () => [...seconds.values()].filter(({ at }) => at > end - 60);

export const isSame = (one, other) => one.domain === other?.domain && one.limit === other?.limit;

/** One limit's decisions in a second, or (with null) all its requests. */
const countsIn = (second, only) => (only ? (second.limits.find((each) => isSame(each, only)) ?? {}) : second);

/** A column of times, and one for each of the named counts. */
export function series(only, names) {
  const start = Math.min(end - 59, ...seconds.keys());
  const times = Array.from({ length: end - start + 1 }, (_, index) => start + index);
  // A second that nobody reported is a gap, not a zero.
  const counts = times.map((at) => (seconds.has(at) ? countsIn(seconds.get(at), only) : null));
  return [times, ...names.map((name) => counts.map((each) => each && (each[name] ?? 0)))];
}

/** Returns a function that gives the last minute's sum of a count. */
export function totals(only) {
  const minute = lastMinute().map((second) => countsIn(second, only));
  return (name) => minute.reduce((sum, counts) => sum + (counts[name] ?? 0), 0);
}

export const hasTraffic = () => [...seconds.values()].some(({ allowed, refused, failed }) => allowed || refused || failed);

/** The last minute's counts for each limit, the most refused first. */
export function byLimit() {
  const found = new Map();
  for (const { domain, limit, allowed, refused, shadow } of lastMinute().flatMap(({ limits }) => limits)) {
    const id = JSON.stringify([domain, limit]);
    if (!found.has(id)) found.set(id, named([domain, limit, 0, 0, 0]));
    const sum = found.get(id);
    sum.allowed += allowed;
    sum.refused += refused;
    sum.shadow += shadow;
  }
  const byName = (a, b) => (a.limit < b.limit ? -1 : Number(a.limit > b.limit));
  return [...found.values()].sort((a, b) => b.refused - a.refused || b.allowed - a.allowed || byName(a, b));
}
