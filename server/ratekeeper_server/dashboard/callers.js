// The most-refused callers.

import { button, code, find } from "./dom.js";
import { count, limitName } from "./format.js";
import { inspectCaller } from "./inspect.js";
import { table } from "./table.js";

const show = table(find("#callers"), {
  key: ({ domain, limit, caller }) => [domain, limit, caller],
  columns: [
    { title: "Caller", cell: ({ caller }) => code(caller) },
    { title: "Limit", cell: limitName },
    { title: "Refused", kind: "number", cell: ({ refused }) => count(refused) },
    { kind: "action", cell: (row) => button("Inspect", () => inspectCaller(row)) },
  ],
});

export const showCallers = (callers) => show(callers, "Nobody was refused in the last minute.");
