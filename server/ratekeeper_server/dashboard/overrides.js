// Lists and removes overrides.

import { call } from "./api.js";
import { confirmed } from "./confirm.js";
import { badge, button, code, find } from "./dom.js";
import { count, limitName, moment } from "./format.js";
import { attempt, report } from "./outcome.js";
import { table } from "./table.js";

const area = find("#overrides");
const more = find("#more-overrides");
const refresh = find("#refresh-overrides");
let listed = new Map();
let cursor = 0;
let total = 0;
let newestLoad = 0;
let isPaged = false;
let hasFailed = false;

const showRows = table(area, {
  stacked: true,
  key: ({ id }) => id,
  columns: [
    { title: "Limit", cell: limitName },
    { title: "Caller", cell: ({ caller }) => code(caller) },
    { title: "Terms", cell: ({ terms }) => terms },
    { title: "Until", cell: ({ until }) => (until ? moment(until) : "no end") },
    { title: "Note", cell: ({ note }) => note },
    { title: "State", cell: ({ state }) => badge(state, state === "active" ? "good" : "warn") },
    { kind: "action", cell: (record) => button("Remove", () => attempt(area, () => remove(record))) },
  ],
});

function show() {
  showRows([...listed.values()], "No overrides. To set one, name a caller above and choose Override.");
  find("#override-count").textContent = cursor ? `${count(listed.size)} of ${count(total)}` : count(total);
  more.hidden = !cursor;
}

/** Loads the first page, or with a cursor adds the next. */
export async function loadOverrides(from = 0) {
  const load = ++newestLoad;
  try {
    let page = { cursor: from };
    // A page may be empty without being the last.
    do page = await call("override_list", { cursor: page.cursor });
    while (page.cursor && !page.overrides.length);
    if (load !== newestLoad) return;
    if (!from) listed = new Map();
    for (const record of page.overrides) listed.set(record.id, record);
    ({ cursor, total } = page);
    isPaged = Boolean(from);
    if (hasFailed) report(area, "");
    hasFailed = false;
    show();
  } catch (error) {
    hasFailed = true;
    report(area, error.message, "bad");
  }
}

async function remove(record) {
  const text = `${record.caller} goes back to the usual terms of ${limitName(record)}.`;
  if (!(await confirmed({ title: "Remove this override?", text, verb: "Remove" }))) return "";
  const { removed } = await call("override_remove", { ids: [record.id] });
  if (listed.delete(record.id)) total -= 1;
  show();
  refresh.focus({ preventScroll: true }); // the button that had the focus has gone
  return removed ? "Removed." : "It was already gone.";
}

more.addEventListener("click", () => loadOverrides(cursor));
refresh.addEventListener("click", () => loadOverrides());
// Overrides end, and others set them. Someone who has paged further keeps their place.
setInterval(() => document.hidden || isPaged || find("dialog[open]") || loadOverrides(), 10_000);
