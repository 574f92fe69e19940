// Looks at one caller, resets it, or starts an override for it.

import { call } from "./api.js";
import { parseAttributes } from "./attributes.js";
import { confirmed } from "./confirm.js";
import { badge, code, find, option } from "./dom.js";
import { count, duration, limitName, plural } from "./format.js";
import { attempt, report } from "./outcome.js";
import { editOverride } from "./override-form.js";
import { table } from "./table.js";

const MASKED = /=#[0-9a-f]{8}(?!\S)/g;
const area = find("#inspect");
const form = find("#caller-form");
const fields = form.elements;

const show = table(area, {
  stacked: true,
  key: ({ limit, caller, terms }) => [limit, caller, terms],
  columns: [
    { title: "Limit", cell: ({ limit }) => limit },
    { title: "Caller", cell: ({ caller }) => code(caller) },
    { title: "Terms", cell: ({ terms }) => terms },
    { title: "State", cell: state },
    { title: "Remaining", kind: "number", cell: remaining },
    { title: "Full again in", kind: "number", cell: ({ reset_after }) => reset_after > 0 && duration(reset_after) },
  ],
});

function remaining({ remaining, size }) {
  return remaining !== null && `${count(remaining)} of ${count(size)}`;
}

function state({ banned_for, banned_as, retry_after, remaining, slots_held, override, shadow }) {
  let verdict = badge("allowed", "good");
  if (banned_for) verdict = badge(`${banned_as} for ${duration(banned_for)}`, "bad");
  else if (retry_after) verdict = badge(`retry in ${duration(retry_after)}`, "refused");
  else if (remaining === 0) verdict = badge("refused", "refused");
  return [
    verdict,
    slots_held > 0 && badge(`${plural(slots_held, "slot")} held`, ""),
    override && badge("override", "warn"),
    shadow && badge("shadow", "shadow"),
  ];
}

function target() {
  return {
    domain: fields.domain.value,
    attributes: parseAttributes(fields.pairs.value),
    limit: fields.limit.value.trim() || undefined,
  };
}

function describe({ domain, limit }) {
  const where = limit ? limitName({ domain, limit }) : `its limits in ${domain}`;
  return `${fields.pairs.value.trim() || "Everyone"} in ${where}`;
}

async function inspect() {
  try {
    const { limits } = await call("inspect", target());
    show(limits);
  } catch (error) {
    // What is on show would pass for this caller's.
    show([]);
    throw error;
  }
}

async function reset() {
  const caller = target();
  const text = `${describe(caller)}: counts, slots, bans and pauses are forgotten.`;
  if (!(await confirmed({ title: "Reset this caller?", text, verb: "Reset" }))) return "";
  const { limits } = await call("reset", caller);
  await inspect();
  return `Reset in ${limits.map(({ limit }) => limit).join(", ")}.`;
}

async function override() {
  const caller = target();
  const overrides = await editOverride(caller, describe(caller));
  if (!overrides) return "";
  await inspect();
  return `Set ${plural(overrides.length, "override")}.`;
}

/** Fills the form from a caller's label. A masked value cannot be recovered, so it is asked for. */
export function inspectCaller({ domain, limit, caller }) {
  const known = caller.replace(MASKED, "=");
  // An inline limit may have brought its domain since the list was loaded.
  if (![...fields.domain.options].some(({ value }) => value === domain)) fields.domain.append(option(domain));
  fields.domain.value = domain;
  fields.limit.value = limit;
  fields.pairs.value = caller === "everyone" ? "" : known;
  area.scrollIntoView({ block: "nearest" });
  fields.pairs.focus();
  if (known === caller) return attempt(area, inspect);
  show([]);
  report(area, `${caller} is masked. Type the real value, then inspect.`, "warn");
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(area, inspect);
});
find("#reset-caller").addEventListener("click", () => form.reportValidity() && attempt(area, reset));
find("#open-override").addEventListener("click", () => form.reportValidity() && attempt(area, override));
