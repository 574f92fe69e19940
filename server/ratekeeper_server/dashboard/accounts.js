// Lists and searches the accounts. Only the pages that are looked at are fetched, with their usage.

import { call } from "./api.js";
import { parseAttributes } from "./attributes.js";
import { badge, button, code, element, find, setText } from "./dom.js";
import { count, plural } from "./format.js";
import { inspectCaller } from "./inspect.js";
import { report } from "./outcome.js";
import { pager } from "./pager.js";
import { onSearch } from "./search.js";
import { table } from "./table.js";
import { readUsage, usageLine } from "./usage.js";

const PAGE = 20;
const area = find("#accounts");
const search = find("#account-search");
const pages = pager(area, PAGE, load);
let listing = newListing(0);
let usage = new Map();
let newestLoad = 0;
let isLoading = false;

const showRows = table(area, {
  stacked: true,
  key: ({ id }) => id,
  columns: [
    { title: "Domain", cell: ({ domain }) => domain },
    { title: "Caller", cell: ({ caller }) => code(caller) },
    { title: "Attributes", cell: (account) => code(attributesOf(account)) },
    { title: "Used", cell: used },
    { kind: "action", cell: (account) => account.state === "active" && button("Inspect", () => inspect(account)) },
  ],
});

function newListing(total) {
  return { text: search.value.trim(), found: new Map(), cursor: 0, isWhole: false, total };
}

function attributesOf({ attributes }) {
  return Object.entries(attributes).map(([name, value]) => `${name}=${value}`).join(" ");
}

function inspect({ domain, caller }) {
  return inspectCaller({ domain, attributes: parseAttributes(caller) });
}

function used({ id, state }) {
  if (state !== "active") return badge(`no effect: ${state}`, "warn");
  const limits = usage.get(id);
  return limits && (limits.length ? limits.map(usageLine) : element("span", "no limit of its own", "hint"));
}

/** Shows the wanted page, and returns its accounts. */
function show() {
  const { text, found, isWhole, total } = listing;
  const page = pages.cut([...found.values()], !isWhole);
  const matches = text && `${count(found.size)} found${isWhole ? "" : " so far"} among `;
  setText(find("#account-count"), matches + plural(total, "account"));
  const none = text ? "No account matches this search." : "No accounts. `ratekeeper account set` makes one.";
  showRows(page, isWhole ? none : isLoading ? "Searching…" : "");
  return page;
}

/** Redis gives accounts in no order. Each answer is sorted alone, so that earlier pages stay put. */
async function fetchMore(into) {
  const { accounts, cursor, total } = await call("account_list", { search: into.text, cursor: into.cursor });
  accounts.sort((a, b) => attributesOf(a).localeCompare(attributesOf(b), "en", { numeric: true }));
  for (const account of accounts) into.found.set(account.id, account);
  Object.assign(into, { cursor, total, isWhole: !cursor });
}

async function load() {
  const own = ++newestLoad;
  isLoading = true;
  try {
    while (!listing.isWhole && listing.found.size < pages.needed()) {
      await fetchMore(listing);
      if (own !== newestLoad) return;
      show();
    }
    const read = await readUsage(show());
    if (own !== newestLoad) return;
    usage = read;
    report(area, "");
  } catch (error) {
    if (own !== newestLoad) return;
    usage = new Map(); // Old counts would pass for live ones.
    report(area, error.message, "bad");
  }
  isLoading = false;
  show();
}

function startOver() {
  listing = newListing(listing.total);
  pages.rewind();
  return load();
}

export function offerAccounts(areInUse) {
  const isNew = areInUse && area.hidden;
  area.hidden = find("#accounts-link").hidden = !areInUse;
  if (isNew) startOver();
}

function refresh() {
  if (document.hidden || area.hidden || isLoading) return;
  // A search may read every account, and a later page must keep its place, so those only renew their usage.
  if (!listing.text && pages.needed() === PAGE) listing = newListing(listing.total);
  load();
}

onSearch(search, startOver);
search.addEventListener("keydown", ({ key }) => key === "Enter" && startOver());
setInterval(refresh, 5000);
