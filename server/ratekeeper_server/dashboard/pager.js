// Shows a long list a page at a time, and says which part of it is on show.

import { button, element } from "./dom.js";
import { count } from "./format.js";

/** Adds the controls to a section. `onTurn` is called when another page is wanted. */
export function pager(area, size, onTurn) {
  let start = 0;
  const place = element("span", "", "hint");
  const previous = button("Previous", () => turn(previous, -size));
  const next = button("Next", () => turn(next, size));
  const controls = element("div", "", "pager");
  controls.hidden = true;
  controls.append(place, previous, next);
  area.append(controls);

  // The buttons are never truly disabled, since that would drop the keyboard's focus.
  function turn(pressed, step) {
    if (pressed.ariaDisabled === "true") return;
    start += step;
    area.querySelector(".rows").scrollTop = 0;
    onTurn();
  }

  return {
    rewind: () => (start = 0),
    /** Returns how many items it takes to fill the wanted page. */
    needed: () => start + size,
    /** Returns the items of the wanted page. `hasMore` says that the list goes on beyond these. */
    cut(items, hasMore = false) {
      while (!hasMore && start && start >= items.length) start -= size;
      const page = items.slice(start, start + size);
      const total = `${hasMore ? "at least " : ""}${count(items.length)}`;
      place.textContent = page.length ? `${count(start + 1)}–${count(start + page.length)} of ${total}` : "";
      previous.ariaDisabled = !start;
      next.ariaDisabled = hasMore ? page.length < size : start + size >= items.length;
      controls.hidden = !start && next.ariaDisabled === "true";
      return page;
    },
  };
}
