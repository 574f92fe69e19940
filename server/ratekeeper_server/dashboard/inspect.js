// Looks at one caller, resets it, or starts an override for it.

import { call } from "./api.js";
import { parseAttributes, writeAttributes } from "./attributes.js";
import { changed, onChange } from "./changes.js";
import { confirmed } from "./confirm.js";
import { badge, code, find, option, setText } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { attempt, report, sentence } from "./outcome.js";
import { editOverride } from "./override-form.js";
import { table } from "./table.js";

const ACCESS = {
  deny: "the access list denies this address, whatever its limits have left",
  exempt: "the access list exempts this address, so no rule counts or refuses it",
};
const area = find("#inspect");
const form = find("#caller-form");
const fields = form.elements;
const notes = find("#inspect-notes");
let given = { text: "", pairs: [] }; // These came from a list, and hold for as long as their text is unchanged.
let inspected = null;
let newestLook = 0;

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

function verdict({ access, banned_for, banned_as, retry_after, used, remaining, override }) {
  if (access) return access === "deny" ? badge("denied by the access list", "bad") : badge("exempt by the access list", "good");
  if (override === "block") return badge("blocked", "bad");
  if (banned_for) return badge(`${banned_as} for ${duration(banned_for)}`, "bad");
  if (retry_after) return badge(`retry in ${duration(retry_after)}`, "refused");
  if (used === null && override !== "exempt") return badge("unknown", "warn");
  return remaining === 0 ? badge("refused", "refused") : badge("allowed", "good");
}

function state(bucket) {
  const { slots_held, override, shadow, degraded, own } = bucket;
  return [
    verdict(bucket),
    slots_held > 0 && badge(`${plural(slots_held, "slot")} held`, ""),
    override && badge("override", "warn"),
    shadow && badge("shadow", "shadow"),
    degraded && badge("degraded", "warn"),
    !own && badge("shared", ""),
  ];
}

function target() {
  return {
    domain: fields.domain.value,
    attributes: fields.pairs.value === given.text ? given.pairs : parseAttributes(fields.pairs.value),
    limit: fields.limit.value.trim() || undefined,
  };
}

function showAnswer({ limits = [], access, warnings = [] }) {
  show(limits);
  setText(notes, [ACCESS[access], ...warnings].filter(Boolean).map(sentence).join(" "));
}

/** Shows the inspected caller as it is now, and returns its buckets. A later look takes precedence. */
async function look() {
  const own = ++newestLook;
  try {
    const answer = await call("inspect", inspected);
    if (own === newestLook) showAnswer(answer);
    return answer.limits;
  } catch (error) {
    // What is on show would pass for this caller's present state.
    if (own === newestLook) showAnswer({});
    throw error;
  }
}

function forget() {
  inspected = null;
  newestLook += 1;
  showAnswer({});
}

/** Inspects the caller in the form, and returns it with its buckets. */
async function inspect() {
  forget();
  const caller = (inspected = target());
  try {
    return [caller, await look()];
  } catch (error) {
    if (inspected === caller) forget();
    throw error;
  }
}

async function showResult() {
  await inspect();
  area.querySelector(".rows").scrollIntoView({ block: "nearest" });
}

/** Inspects before a change, so that a mistake shows at once and the question names the right buckets. */
async function ownBuckets() {
  const [caller, buckets] = await inspect();
  const own = buckets.filter((each) => each.own);
  if (own.length) return [caller, own];
  throw new Error("These attributes name no bucket of a caller's own. To change one that everyone shares, name its limit and give no attributes.");
}

const places = (buckets) => [...new Set(buckets.map(({ caller, limit }) => `${caller} in ${limit}`))].join(", ");

async function reset() {
  const [caller, own] = await ownBuckets();
  const text = `${places(own)}: counts, slots, bans and pauses are forgotten.`;
  if (!(await confirmed({ title: "Reset this caller?", text, verb: "Reset" }))) return "";
  const { limits } = await call("reset", caller).finally(changed);
  return `Reset ${places(limits)}.`;
}

async function override() {
  const answer = await editOverride(...(await ownBuckets())).finally(changed);
  if (!answer) return "";
  const { overrides, warnings } = answer;
  return [`set ${plural(overrides.length, "override")}: ${places(overrides)}`, ...warnings].map(sentence).join(" ");
}

/** Fills the form from a row of a list of callers, and inspects that caller. */
export function inspectCaller({ domain, limit, caller, attributes }) {
  // An inline limit may have brought its domain since the list was loaded.
  if (![...fields.domain.options].some(({ value }) => value === domain)) fields.domain.append(option(domain));
  fields.domain.value = domain;
  fields.limit.value = limit ?? "";
  fields.pairs.value = writeAttributes(attributes ?? []);
  given = { text: fields.pairs.value, pairs: attributes ?? [] };
  // The field of attributes would bring up a phone's keyboard, over the result.
  form.querySelector(".primary").focus();
  forget();
  if (attributes) return attempt(area, showResult);
  report(area, `An instance of an earlier release reported ${caller}. Type its attributes, then inspect.`, "warn");
}

onChange(() => inspected && look().catch((error) => setText(notes, error.message)));
form.addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(area, showResult);
});
find("#reset-caller").addEventListener("click", () => form.reportValidity() && attempt(area, reset));
find("#open-override").addEventListener("click", () => form.reportValidity() && attempt(area, override));
