// The admin token: asks for it, and keeps it for the life of the tab.

import { find } from "./dom.js";
import { report } from "./outcome.js";

const KEY = "ratekeeper-token";
const dialog = find("#token-dialog");
const form = dialog.querySelector("form");
let asking = null;

export const token = () => sessionStorage.getItem(KEY);

/** Resolves once a token is entered. Calls that wait at the same time share one prompt. */
export function askForToken() {
  asking ??= new Promise((resolve) => {
    report(dialog, token() ? "That token was not accepted." : "", "bad");
    form.onsubmit = () => {
      sessionStorage.setItem(KEY, form.elements.token.value.trim());
      form.reset();
      asking = null;
      resolve();
    };
    dialog.showModal();
  });
  return asking;
}

// Nothing on the page works without the token, so Escape leads nowhere.
dialog.addEventListener("close", () => asking && dialog.showModal());
