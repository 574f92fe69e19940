// The totals and the chart, for all requests or for a chosen limit's decisions.

import { limitTable } from "./by-limit.js";
import { draw } from "./chart.js";
import { element, find, setText, update } from "./dom.js";
import { offerExample } from "./example.js";
import { count, limitName, refusedShare } from "./format.js";
import { hasTraffic, series, totals } from "./history.js";

const CHARTED = ["allowed", "refused", "shadow", "failed", "degraded"];
// Each of these has a tile only while it is above zero.
const RARE = [
  ["Failed", "failed", "bad"],
  ["Denied by an access list", "denied", "refused"],
  ["Too large", "too_large", "refused"],
  ["Would refuse", "shadow", "shadow"],
  ["Met no limit", "unmatched", ""],
  ["Decided without Redis", "degraded", "warn"],
  ["Limited locally", "local", "warn"],
  ["New to a closed limit", "overflowed", "warn"],
];
const showLimits = limitTable(chartLimit);
let chosen = null;

function chartLimit(limit) {
  chosen = limit;
  find("#chart-all").hidden = !limit;
  showChosen();
  // On a phone the chart is a screen away from the table.
  if (limit) find("#traffic").scrollIntoView({ block: "nearest" });
}

function tile(title, text, tone = "") {
  const made = element("div");
  made.append(element("dt", title), element("dd", text, tone));
  return made;
}

function showChosen() {
  const sum = totals(chosen);
  setText(find("#charted"), chosen ? limitName(chosen) : "all limits");
  setText(find("#counted"), `${chosen ? "this limit's decisions" : "requests"} a second, across all instances`);
  update(find("#totals"), [
    tile("Allowed, last minute", count(sum("allowed")), "allowed"),
    tile("Refused", count(sum("refused")), "refused"),
    tile("Share refused", refusedShare(sum("allowed"), sum("refused"))),
    ...RARE.filter(([, name]) => sum(name)).map(([title, name, tone]) => tile(title, count(sum(name)), tone)),
  ]);
  draw(series(chosen, CHARTED));
  showLimits(chosen);
}

export function showTraffic({ kept_for }) {
  const caveats = [
    totals(null)("by_decisions") && "An older instance counts a request once for each limit, and leaves out those it denies.",
    kept_for < 60 && `The reports are so large that only ${kept_for} s are kept, which the callers and a newly opened page cover.`,
  ];
  setText(find("#traffic-caveat"), caveats.filter(Boolean).join(" "));
  offerExample(!hasTraffic());
  showChosen();
}

find("#chart-all").addEventListener("click", () => {
  chartLimit(null);
  find("#limit-search").focus({ preventScroll: true }); // The button that had the focus is now hidden.
});
