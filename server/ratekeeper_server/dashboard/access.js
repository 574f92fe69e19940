// Lists the items of the domains' access lists.

import { badge, code, element, find } from "./dom.js";
import { count, plural } from "./format.js";
import { table } from "./table.js";

const TONES = { allow: "allowed", deny: "refused", exempt: "good" };
const area = find("#access");

const show = table(area, {
  stacked: true,
  key: ({ domain, position }) => [domain, position],
  columns: [
    { title: "Item", cell: ({ domain, position }) => `${domain}, item ${position}` },
    { title: "Effect", cell: ({ effect }) => badge(effect, TONES[effect]) },
    { title: "Addresses", cell: addresses },
  ],
});

function addresses({ sources, total }) {
  const more = total - sources.length;
  return [code(sources.join(", ")), more > 0 && element("span", `and ${count(more)} more`, "hint")];
}

export function showAccess({ access, access_total }) {
  const part = access.length < access_total ? `the first ${count(access.length)} of ` : "";
  find("#access-count").textContent = `${part}${plural(access_total, "item")} · the first match wins, before any limit`;
  area.hidden = !access.length;
  show(access);
}
