// Reads and shows what some accounts have used of their limits.

import { call } from "./api.js";
import { badge, element } from "./dom.js";
import { count, duration } from "./format.js";

const OVERRIDES = { rate: "overridden", exempt: "exempt", block: "blocked" };

/** Returns the limits of each account that has an effect, by its id. */
export async function readUsage(accounts) {
  const active = accounts.filter(({ state }) => state === "active");
  const answers = [...new Set(active.map(({ domain }) => domain))].map((domain) => {
    const ids = active.filter((each) => each.domain === domain).map(({ id }) => id);
    return call("usage", { domain, ids });
  });
  const found = (await Promise.all(answers)).flatMap((answer) => answer.accounts);
  return new Map(found.map(({ id, limits }) => [id, limits]));
}

function meter({ name, used, limit }) {
  const made = Object.assign(element("meter"), { max: limit, high: limit * 0.8, optimum: 0, value: used });
  made.ariaLabel = `Used of ${name}`;
  return made;
}

export function usageLine(usage) {
  const { name, per, used, limit, reset_after, override, banned_for, shadow, unknown } = usage;
  const made = element("span", "", "usage");
  const parts = [
    used !== null && meter(usage),
    element("span", used === null ? name : `${name}: ${count(used)} of ${count(limit)}`),
    element("span", ` per ${per.join(", ")}${reset_after ? `, resets in ${duration(reset_after)}` : ""}`, "hint"),
    override && badge(OVERRIDES[override], "warn"),
    banned_for > 0 && badge(`banned for ${duration(banned_for)}`, "bad"),
    shadow && badge("shadow", "shadow"),
    unknown && element("span", `unknown: ${unknown}`, "warn"),
  ];
  made.append(...parts.filter(Boolean));
  return made;
}
