// Each instance's health, and what is wrong with the whole.

import { badge, code, element, find, update } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { table } from "./table.js";

// Instances report every second.
const STALE_AFTER = 3;

const isStale = (instance) => instance.silent_for > STALE_AFTER;

const showInstances = table(find("#instances"), {
  stacked: true,
  key: ({ name }) => name,
  columns: [
    { title: "Instance", cell: ({ name }) => name },
    { title: "Health", cell: ({ flags }) => (flags.length ? flags : badge("healthy", "good")) },
    { title: "Rules", cell: ({ rules_versions }) => rules_versions.map(code) },
    { title: "Workers", kind: "number", cell: ({ workers }) => count(workers) },
    { title: "Up for", kind: "number", cell: ({ uptime }) => duration(Math.round(uptime)) },
  ],
});

function flags(instance, usualVersion, redisOk) {
  const { silent_for, rules_versions, unavailable, degraded } = instance;
  return [
    !redisOk && !isStale(instance) && badge("Redis is away", "bad"),
    isStale(instance) && badge(`silent for ${duration(Math.round(silent_for))}`, "warn"),
    rules_versions.some((version) => version !== usualVersion) && badge("other rules", "warn"),
    unavailable > 0 && badge(`${count(unavailable)} failed`, "bad"),
    degraded > 0 && badge(`${count(degraded)} decided without Redis`, "warn"),
  ].filter(Boolean);
}

function commonest(values) {
  const times = (value) => values.filter((each) => each === value).length;
  return [...new Set(values)].sort((a, b) => times(b) - times(a))[0];
}

function showProblems(problems, status) {
  update(find("#problems"), problems.map(([tone, text]) => element("p", text, `problem ${tone}`)));
  const pill = find("#status");
  pill.className = `badge ${problems[0]?.[0] ?? "good"}`;
  if (pill.textContent !== status) pill.textContent = status;
}

export function showHealth({ instances, redis_ok }) {
  const live = instances.filter((instance) => !isStale(instance));
  const silent = instances.length - live.length;
  const versions = live.flatMap(({ rules_versions }) => rules_versions);
  const usual = commonest(versions);
  const problems = [
    !redis_ok && ["bad", "Redis is away for this instance. Failure policies decide, and it cannot see the others."],
    new Set(versions).size > 1 && ["warn", "Instances run different rules. Look for a failed reload in their logs."],
    redis_ok && silent > 0 && ["warn", `${plural(silent, "instance")} stopped reporting.`],
  ].filter(Boolean);
  document.body.classList.remove("outdated");
  showProblems(problems, redis_ok ? `Live · ${plural(live.length, "instance")}` : "Redis is away");
  showInstances(
    instances.map((instance) => ({ ...instance, flags: flags(instance, usual, redis_ok) })),
    redis_ok ? "No instance has reported yet." : "Unknown while Redis is away.",
  );
}

export function showOffline(error) {
  document.body.classList.add("outdated");
  showProblems([["bad", `${error.message} The figures below are old. Trying again.`]], "Offline");
}
