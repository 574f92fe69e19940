// A table whose rows keep their identity, so that a refresh does not take the keyboard's place.

import { element, update } from "./dom.js";
import { buttonsIn, moveFocus, setTabStops, usableRows } from "./row-keys.js";

/**
 * Each column is {title, cell, kind}; `cell` turns an item into a text, an element or a list of
 * elements. `key` tells items apart. A `stacked` table is shown as blocks on a phone.
 * Tab stops in one row only, so that a long table is quickly passed; the arrow keys choose the row.
 * Returns a function that shows a list of items, or a text in place of an empty one.
 */
export function table(area, { columns, key, stacked = false }) {
  const grid = element("table", "", stacked ? "stacked" : "");
  const titles = columns.map(({ title, kind }) => element(title ? "th" : "td", title, kind));
  grid.createTHead().insertRow().append(...titles);
  grid.hidden = true;
  const body = grid.createTBody();
  const empty = element("p", "", "empty");
  empty.hidden = true;
  area.querySelector(".rows").append(grid, empty);
  let rows = new Map();
  let current = null;
  let hasBeenEntered = false;

  function newRow() {
    const row = element("tr");
    for (const { title = "", kind } of columns) {
      row.appendChild(element("td", "", kind)).dataset.title = title;
    }
    return row;
  }

  function fill(row, item) {
    columns.forEach(({ cell }, index) => {
      const parts = [cell(item)].flat().filter((part) => part || part === 0);
      const nodes = parts.map((part) => (part instanceof Node ? part : element("span", part)));
      setTabStops(nodes.filter((node) => node.tagName === "BUTTON"), row === current);
      update(row.cells[index], nodes);
    });
  }

  function makeCurrent(row) {
    setTabStops(buttonsIn(current), false);
    current = row;
    setTabStops(buttonsIn(current), true);
  }

  body.addEventListener("focusin", ({ target }) => {
    hasBeenEntered = true;
    makeCurrent(target.closest("tr"));
  });
  body.addEventListener("keydown", moveFocus);

  return (items, whenEmpty = "") => {
    const focused = document.activeElement;
    const old = rows;
    rows = new Map();
    for (const item of items) {
      const id = JSON.stringify(key(item));
      rows.set(id, old.get(id) ?? newRow());
      fill(rows.get(id), item);
    }
    for (const [id, row] of old) if (!rows.has(id)) row.remove();
    [...rows.values()].forEach((row, index) => {
      if (body.rows[index] !== row) body.insertBefore(row, body.rows[index] ?? null);
    });
    if (!body.contains(focused)) makeCurrent(current?.isConnected && hasBeenEntered ? current : usableRows(body)[0]);
    // Moving a row drops its focus.
    if (focused !== document.activeElement) focused.focus({ preventScroll: true });
    grid.hidden = !items.length;
    empty.hidden = items.length > 0 || !whenEmpty;
    empty.textContent = whenEmpty;
  };
}
