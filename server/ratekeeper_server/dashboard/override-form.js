// The dialog that sets an override.

import { call } from "./api.js";
import { element, find, option } from "./dom.js";
import { attempt, report } from "./outcome.js";

const dialog = find("#override-dialog");
const form = dialog.querySelector("form");
const fields = form.elements;
const cancel = find("#cancel-override");
let buckets = [];
let saving = null;
let hasDraft = false; // A form that could not be saved is kept for the next try.

// A disabled fieldset is hidden, and left out of validation and of the form's data.
function showChosenFields() {
  for (const group of form.querySelectorAll("fieldset")) {
    group.disabled = group.dataset.effect !== fields.effect.value && group.dataset.ends !== fields.ends.value;
  }
}

/** Offers the limits that the effect fits. Only an exemption or a block can be for all of them. */
function offerLimits() {
  const effect = fields.effect.value;
  const isForAll = effect === "exempt" || effect === "block";
  const names = new Set(buckets.filter((each) => isForAll || each[effect] !== null).map(({ limit }) => limit));
  const choices = [...names].map(option);
  if (names.size !== 1) {
    const first = isForAll ? "All of these" : names.size ? "Choose one" : "None has such terms";
    choices.unshift(Object.assign(option(first), { value: "" }));
  }
  fields.limit.replaceChildren(...choices);
  fields.limit.required = !isForAll;
}

/** Starts the fields from the chosen limit's terms, so that a burst is never kept unseen. */
function offerTerms() {
  const bucket = buckets.find(({ limit }) => limit === fields.limit.value);
  for (const name of ["rate", "burst", "concurrency"]) fields[name].defaultValue = bucket?.[name] ?? "";
}

function endTime(text) {
  const seconds = new Date(text).getTime() / 1000;
  // JSON would turn NaN into null, which means no end.
  if (Number.isNaN(seconds)) throw new Error(`${text} is not a time that an override can end at.`);
  return seconds;
}

function terms() {
  const { effect, limit, rate, burst, concurrency, duration, until, note } = Object.fromEntries(new FormData(form));
  return {
    ...(limit && { limit }),
    rate,
    burst: burst ? Number(burst) : undefined,
    concurrency: concurrency ? Number(concurrency) : undefined,
    exempt: effect === "exempt" || undefined,
    block: effect === "block" || undefined,
    duration,
    until: until === undefined ? undefined : endTime(until),
    note: note || undefined,
  };
}

async function save(caller) {
  hasDraft = cancel.disabled = true;
  try {
    saving = call("override_set", { ...caller, ...terms() });
    const answer = await saving;
    hasDraft = false;
    return answer;
  } finally {
    saving = null;
    cancel.disabled = false;
  }
}

function fill(own) {
  buckets = own;
  find("#override-target").textContent = [...new Set(own.map(({ caller }) => caller))].join(", ");
  const now = own.map(({ limit, terms, override }) => `${limit}: ${terms}${override ? " (an override)" : ""}`);
  find("#override-now").replaceChildren(...now.map((text) => element("li", text)));
  find("#override-replaces").hidden = !own.some(({ override }) => override);
  if (!hasDraft) {
    form.reset();
    if (own.every(({ rate }) => rate === null)) fields.effect.value = "concurrency";
  }
  showChosenFields();
  offerLimits();
  offerTerms();
  report(dialog, "");
}

/** Takes a caller and its own buckets. Resolves with the API's answer, or with null if dismissed. */
export function editOverride(caller, own) {
  fill(own);
  dialog.showModal();
  return new Promise((resolve) => {
    // A browser may close the dialog all the same, and a save that is under way must still be reported.
    dialog.onclose = () => resolve(saving);
    form.onsubmit = (event) => {
      event.preventDefault();
      attempt(dialog, async () => {
        resolve(await save(caller));
        dialog.close();
      });
    };
  });
}

form.addEventListener("change", ({ target }) => {
  showChosenFields();
  if (target === fields.effect) offerLimits();
  offerTerms();
});
dialog.addEventListener("cancel", (event) => saving && event.preventDefault());
cancel.addEventListener("click", () => dialog.close());
