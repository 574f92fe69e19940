// The table of what each active limit has decided, with its search.

import { button, element, find, setText } from "./dom.js";
import { count, limitName, plural, refusedShare } from "./format.js";
import { byLimit, isSame, totals } from "./history.js";
import { pager } from "./pager.js";
import { onSearch } from "./search.js";
import { table } from "./table.js";

const PAGE = 100;
const LATE = "More limits are active than one report holds, so the quieter ones' counts come late, in bunches.";
const area = find("#limits");
const search = find("#limit-search");

const tinted = (number, tone) => element("span", count(number), number ? tone : "hint");

/** Returns a function that shows the table, given the charted limit. `onChoose` gets the next one. */
export function limitTable(onChoose) {
  let chosen = null;
  const pages = pager(area, PAGE, show);
  const showRows = table(area, {
    key: ({ domain, limit }) => [domain, limit],
    columns: [
      { title: "Limit, to chart", cell: chooser },
      { title: "Allowed", kind: "number", cell: ({ allowed }) => count(allowed) },
      { title: "Refused", kind: "number", cell: ({ refused }) => tinted(refused, "refused") },
      { title: "Share", kind: "number", cell: ({ allowed, refused }) => refusedShare(allowed, refused) },
      { title: "Would refuse", kind: "number", cell: ({ shadow }) => tinted(shadow, "shadow") },
    ],
  });

  function chooser(limit) {
    const made = button(limitName(limit), () => toggle(limit, made.parentElement), "link");
    made.setAttribute("aria-pressed", isSame(limit, chosen));
    return made;
  }

  function toggle(limit, cell) {
    onChoose(isSame(limit, chosen) ? null : limit);
    cell.firstChild.focus({ preventScroll: true });
  }

  function show() {
    const text = search.value.trim().toLowerCase();
    const active = byLimit();
    const found = active.filter((each) => limitName(each).toLowerCase().includes(text));
    const part = text && `${count(found.length)} of `;
    setText(find("#limit-count"), `${part}${plural(active.length, "limit")} in the last minute`);
    setText(find("#limits-caveat"), totals(null)("waiting_limits") ? LATE : "");
    showRows(pages.cut(found), active.length ? "No active limit matches this search." : "No request has met a limit in the last minute.");
  }

  onSearch(search, () => {
    pages.rewind();
    show();
  });
  return (limit) => {
    chosen = limit;
    show();
  };
}
