// The totals, the chart and the table by limit, for all limits or a chosen one.

import { draw } from "./chart.js";
import { button, element, find, update } from "./dom.js";
import { count, limitName, percent } from "./format.js";
import { byLimit, isSame, series, totals } from "./history.js";
import { table } from "./table.js";

const MOST_ROWS = 200;
let chosen = null;

const tinted = (number, tone) => element("span", count(number), number ? tone : "hint");
const refusedShare = ({ allowed, refused }) => percent(refused, allowed + refused);

const showLimits = table(find("#limits"), {
  key: ({ domain, limit }) => [domain, limit],
  columns: [
    { title: "Limit", cell: chooser },
    { title: "Allowed", kind: "number", cell: ({ allowed }) => count(allowed) },
    { title: "Refused", kind: "number", cell: ({ refused }) => tinted(refused, "refused") },
    { title: "Share", kind: "number", cell: refusedShare },
    { title: "Would refuse", kind: "number", cell: ({ shadow }) => tinted(shadow, "shadow") },
  ],
});

function chooser(limit) {
  const made = button(limitName(limit), () => toggle(limit, made), "link");
  made.setAttribute("aria-pressed", isSame(limit, chosen));
  return made;
}

function toggle(limit, pressed) {
  const cell = pressed.parentElement;
  chartLimit(isSame(limit, chosen) ? null : limit);
  cell.firstChild.focus();
}

function chartLimit(limit) {
  chosen = limit;
  find("#charted").textContent = limit ? limitName(limit) : "all limits";
  find("#chart-all").hidden = !limit;
  showTraffic();
}

function tile(title, text, tone = "") {
  const made = element("div");
  made.append(element("dt", title), element("dd", text, tone));
  return made;
}

export function showTraffic() {
  const sums = totals(chosen);
  const rare = [
    ["Would refuse", sums.shadow, "shadow"],
    ["Met no limit", sums.unmatched, ""],
    ["Decided without Redis", sums.degraded, "warn"],
    ["Failed", sums.unavailable, "bad"],
  ];
  update(find("#totals"), [
    tile("Allowed, last minute", count(sums.allowed), "allowed"),
    tile("Refused", count(sums.refused), "refused"),
    tile("Share refused", refusedShare(sums)),
    ...rare.filter(([, number]) => number).map(([title, number, tone]) => tile(title, count(number), tone)),
  ]);
  draw(series(chosen));
  showLimits(byLimit().slice(0, MOST_ROWS), "No request has met a limit in the last minute.");
}

find("#chart-all").addEventListener("click", () => chartLimit(null));
