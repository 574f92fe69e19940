// The dialog that sets an override.

import { call } from "./api.js";
import { find } from "./dom.js";
import { attempt, report } from "./outcome.js";
import { loadOverrides } from "./overrides.js";

const dialog = find("#override-dialog");
const form = dialog.querySelector("form");
const fields = form.elements;

// A disabled fieldset is hidden, and left out of validation and of the form's data.
function showChosenFields() {
  for (const group of form.querySelectorAll("fieldset")) {
    group.disabled = group.dataset.effect !== fields.effect.value && group.dataset.ends !== fields.ends.value;
  }
}

function terms() {
  const { effect, rate, burst, concurrency, duration, until, note } = Object.fromEntries(new FormData(form));
  return {
    rate,
    burst: burst ? Number(burst) : undefined,
    concurrency: concurrency ? Number(concurrency) : undefined,
    exempt: effect === "exempt" || undefined,
    block: effect === "block" || undefined,
    duration,
    until: until ? new Date(until).getTime() / 1000 : undefined,
    note: note || undefined,
  };
}

/** Resolves with the overrides that were set, or with null if the dialog is dismissed. */
export function editOverride(caller, description) {
  find("#override-target").textContent = description;
  form.reset();
  showChosenFields();
  report(dialog, "");
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(null);
    form.onsubmit = (event) => {
      event.preventDefault();
      attempt(dialog, async () => {
        const { overrides } = await call("override_set", { ...caller, ...terms() });
        resolve(overrides);
        dialog.close();
        loadOverrides();
      });
    };
  });
}

form.addEventListener("change", showChosenFields);
find("#cancel-override").addEventListener("click", () => dialog.close());
