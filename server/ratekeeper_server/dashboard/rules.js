// Lists and searches the loaded rules and the inline limits, and resets a whole limit.

import { showAccess } from "./access.js";
import { offerAccounts } from "./accounts.js";
import { call } from "./api.js";
import { confirmed } from "./confirm.js";
import { badge, button, code, find, option, update } from "./dom.js";
import { setExample } from "./example.js";
import { count, limitName, moment, plural } from "./format.js";
import { attempt, report } from "./outcome.js";
import { onSearch } from "./search.js";
import { table } from "./table.js";

const area = find("#rules");
const search = find("#rule-search");
let newestLoad = 0;
let hasWarned = false;

const show = table(area, {
  stacked: true,
  key: ({ domain, limit, terms, per }) => [domain, limit, terms, per],
  columns: [
    { title: "Limit", cell: (rule) => [limitName(rule), rule.shadow && badge("shadow", "shadow")] },
    { title: "When", cell: conditions },
    { title: "Terms", cell: ({ terms, cases }) => [terms, cases > 0 && badge(plural(cases, "case"), "hint")] },
    { title: "Per", cell: ({ per }) => per.length > 0 && code(per.join(", ")) },
    { title: "Last used", cell: ({ last_used }) => last_used && moment(last_used) },
    { kind: "action", cell: (rule) => button("Reset all", () => attempt(area, () => reset(rule))) },
  ],
});

function conditions({ when, unless }) {
  return [when && code(when), unless && code(`unless ${unless}`)];
}

function offerNames({ domains, limits }) {
  const select = find("#caller-form select");
  const chosen = select.value;
  update(select, domains.map(option));
  if (domains.includes(chosen)) select.value = chosen;
  update(find("#limit-names"), [...new Set(limits.map(({ limit }) => limit))].map(option));
}

/** A load that nobody asked for leaves the last outcome on show. */
export async function loadRules(isRoutine = false) {
  const load = ++newestLoad;
  try {
    const rules = await call("rules", { search: search.value.trim() });
    if (load !== newestLoad) return;
    const { limits, total, version, warnings } = rules;
    const part = limits.length < total ? `${count(limits.length)} of ` : "";
    const rest = part && "; search for the others";
    find("#rule-count").textContent = `${part}${plural(total, "limit")}${rest} · version ${version}`;
    if (!isRoutine || hasWarned || warnings.length) report(area, warnings.join("; "), "warn");
    hasWarned = warnings.length > 0;
    show(limits, search.value ? "No limit matches this search." : "No limits are loaded.");
    offerNames(rules);
    showAccess(rules);
    offerAccounts(Object.keys(rules.accounts).length > 0);
    setExample(rules.example);
  } catch (error) {
    hasWarned = true;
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

onSearch(search, loadRules);
// Applications bring new inline limits at any time.
setInterval(() => document.hidden || find("dialog[open]") || loadRules(true), 10_000);
