// Moves the keyboard's focus between the rows of a table.

const STEPS = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -Infinity, End: Infinity };

export const buttonsIn = (row) => [...(row?.querySelectorAll("button") ?? [])];
export const usableRows = (body) => [...body.rows].filter((row) => row.querySelector("button"));

export function setTabStops(buttons, areStops) {
  for (const each of buttons) each.tabIndex = areStops ? 0 : -1;
}

/** Handles a key in a table's body. The focus stays in its column where the other row has one. */
export function moveFocus(event) {
  if (!(event.key in STEPS) || event.target.tagName !== "BUTTON") return;
  event.preventDefault();
  const rows = usableRows(event.currentTarget);
  const row = event.target.closest("tr");
  const wanted = rows.indexOf(row) + STEPS[event.key];
  const buttons = buttonsIn(rows[Math.max(0, Math.min(wanted, rows.length - 1))]);
  (buttons[buttonsIn(row).indexOf(event.target)] ?? buttons[0]).focus();
}
