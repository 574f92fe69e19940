// Lists and searches the loaded rules, and resets a whole limit.

import { call } from "./api.js";
import { confirmed } from "./confirm.js";
import { badge, button, code, element, find, update } from "./dom.js";
import { count, limitName, plural } from "./format.js";
import { attempt, report } from "./outcome.js";
import { table } from "./table.js";

const area = find("#rules");
const search = find("#rule-search");
let newestLoad = 0;
let typing = 0;

const show = table(area, {
  stacked: true,
  key: ({ domain, limit }) => [domain, limit],
  columns: [
    { title: "Limit", cell: (rule) => [limitName(rule), rule.shadow && badge("shadow", "shadow")] },
    { title: "Terms", cell: ({ terms }) => terms },
    { title: "Per", cell: ({ per }) => per.length > 0 && code(per.join(", ")) },
    { kind: "action", cell: (rule) => button("Reset all", () => attempt(area, () => reset(rule))) },
  ],
});

function option(name) {
  const made = element("option", name);
  made.value = name;
  return made;
}

function offerNames({ domains, limits }) {
  const select = find("#caller-form select");
  const chosen = select.value;
  update(select, domains.map(option));
  if (domains.includes(chosen)) select.value = chosen;
  update(find("#limit-names"), [...new Set(limits.map(({ limit }) => limit))].map(option));
}

export async function loadRules() {
  const load = ++newestLoad;
  try {
    const rules = await call("rules", { search: search.value.trim() });
    if (load !== newestLoad) return;
    const { limits, total, version } = rules;
    const part = limits.length < total ? `${count(limits.length)} of ` : "";
    find("#rule-count").textContent = `${part}${plural(total, "limit")} · version ${version}`;
    report(area, "");
    show(limits, search.value ? "No limit matches this search." : "No limits are loaded.");
    offerNames(rules);
  } catch (error) {
    report(area, error.message, "bad");
  }
}

async function reset({ domain, limit }) {
  const name = limitName({ domain, limit });
  const text = `Every caller of ${name} starts afresh, on all instances: counts, slots and bans are forgotten.`;
  if (!(await confirmed({ title: "Reset the whole limit?", text, verb: "Reset everyone" }))) return "";
  await call("reset", { domain, limit, everyone: true });
  return `Reset ${name} for everyone.`;
}

search.addEventListener("input", () => {
  clearTimeout(typing);
  typing = setTimeout(loadRules, 150);
});
