// Asks before a change that cannot be undone.

import { find } from "./dom.js";

const dialog = find("#confirm-dialog");

export function confirmed({ title, text, verb }) {
  find("#confirm-title").textContent = title;
  find("#confirm-text").textContent = text;
  find("#confirm-yes").textContent = verb;
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.addEventListener("close", () => resolve(dialog.returnValue === "yes"), { once: true });
  });
}
