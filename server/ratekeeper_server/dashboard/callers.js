// The most-refused callers, and those whom shadow limits would refuse.

import { button, code, find } from "./dom.js";
import { count, limitName } from "./format.js";
import { inspectCaller } from "./inspect.js";
import { table } from "./table.js";

// A row without a limit is one that the domain's access list refused.
const refuser = (row) => (row.limit ? limitName(row) : `${row.domain}, access list`);

const callerTable = (area, counted) =>
  table(area, {
    key: ({ domain, limit, caller }) => [domain, limit, caller],
    columns: [
      { title: "Caller", cell: ({ caller }) => code(caller) },
      { title: "Limit", cell: refuser },
      { title: counted, kind: "number", cell: ({ refused }) => count(refused) },
      { kind: "action", cell: (row) => button("Inspect", () => inspectCaller(row)) },
    ],
  });

const showRefused = callerTable(find("#callers"), "Refused");
const showShadowed = callerTable(find("#shadowed"), "Would refuse");

export function showCallers({ callers, shadow_callers }) {
  showRefused(callers, "No caller was refused in the last minute.");
  showShadowed(shadow_callers);
  find("#shadowed").hidden = !shadow_callers.length;
}
