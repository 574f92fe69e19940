// Lists, searches and removes overrides.

import { call } from "./api.js";
import { changed, onChange } from "./changes.js";
import { confirmed } from "./confirm.js";
import { badge, button, code, find, setText } from "./dom.js";
import { count, limitName, moment } from "./format.js";
import { attempt, report } from "./outcome.js";
import { pager } from "./pager.js";
import { onSearch } from "./search.js";
import { table } from "./table.js";

const PAGE = 25;
const area = find("#overrides");
const search = find("#override-search");
const pages = pager(area, PAGE, loadOverrides);
let newestLoad = 0;
let hasFailed = false;

const showRows = table(area, {
  stacked: true,
  // A row's button holds on to its override, so other terms must make another row.
  key: ({ id, terms, until, beneath }) => [id, terms, until, beneath],
  columns: [
    { title: "Limit", cell: limitName },
    { title: "Caller", cell: ({ caller }) => code(caller) },
    { title: "Terms", cell: ({ terms }) => terms },
    { title: "Until", cell: ({ until }) => (until ? moment(until) : "no end") },
    { title: "Note", cell: ({ note }) => note },
    { title: "State", cell: ({ state }) => badge(state, state === "active" ? "good" : "warn") },
    { kind: "action", cell: (row) => button("Remove", () => attempt(area, () => remove(row))) },
  ],
});

/** Gives a row for the override in force, and one for each that lies beneath it. */
function rowsOf(record) {
  const terms = record.terms.split("; then ");
  return [record, ...(record.then ?? [])].map(({ until, note }, height) => ({
    ...record,
    until,
    note,
    terms: terms[height],
    beneath: terms[height + 1],
    isInForce: !height,
    state: height ? `waits for the ${terms[height - 1]} to end` : record.state,
  }));
}

function show({ overrides, found, total }, text) {
  const none = text ? "No override matches this search." : "No overrides. To set one, name a caller above and choose Override.";
  showRows(overrides.flatMap(rowsOf), none);
  setText(find("#override-count"), text ? `${count(found)} of ${count(total)}` : count(total));
}

/** Loads the page that is wanted, so that a refresh keeps the reader's place. */
export async function loadOverrides() {
  const load = ++newestLoad;
  const [text, needed] = [search.value.trim(), pages.needed()];
  try {
    const answer = await call("override_search", { search: text, offset: needed - PAGE, count: PAGE }, 30);
    if (load !== newestLoad) return;
    pages.cut(Array(answer.found));
    // The list may have shrunk, so that the pager has gone back to its last page.
    if (pages.needed() !== needed) return loadOverrides();
    if (hasFailed) report(area, "");
    hasFailed = false;
    show(answer, text);
  } catch (error) {
    if (load !== newestLoad) return;
    hasFailed = true;
    report(area, error.message, "bad");
  }
}

function effectOfRemoving(row) {
  const { caller, terms, beneath, isInForce } = row;
  if (!isInForce) return `${caller} keeps its present override in ${limitName(row)}, but will not return to ${terms}.`;
  return `${caller} goes back to ${beneath ? `its override of ${beneath} in` : "the usual terms of"} ${limitName(row)}.`;
}

async function remove(row) {
  if (!(await confirmed({ title: "Remove this override?", text: effectOfRemoving(row), verb: "Remove" }))) return "";
  // Of a caller's overrides in one limit, no two have the same end.
  const only = row.terms.split(" ")[0] || undefined;
  const { removed } = await call("override_remove", { ids: [row.id], only, until: row.until ?? "never" });
  await changed();
  // The button that had the focus has gone, and the search field would bring up a phone's keyboard.
  (area.querySelector('tbody [tabindex="0"]') ?? area).focus({ preventScroll: true });
  return removed ? "Removed." : "It was already gone.";
}

onSearch(search, () => {
  pages.rewind();
  return loadOverrides();
});
onChange(loadOverrides);
