// The line in a section or a dialog that says how its last action went.

export function report(area, text, tone = "") {
  const line = area.querySelector(".outcome");
  line.textContent = text;
  line.className = `outcome ${tone}`;
}

/** Runs an action, and reports the text that it returns or its error. Ignores a double click. */
export async function attempt(area, action) {
  if (area.ariaBusy === "true") return;
  area.ariaBusy = "true";
  try {
    report(area, (await action()) ?? "", "good");
  } catch (error) {
    report(area, error.message, "bad");
  } finally {
    area.ariaBusy = "false";
  }
  // On a phone, the line may be far from the button that was pressed.
  area.querySelector(".outcome:not(:empty)")?.scrollIntoView({ block: "nearest" });
}

/** News of a success would pass for the result of the reader's next action, so that removes it. */
function clearSuccesses({ type, target }) {
  if (type === "click" && !target.closest("button")) return;
  for (const line of document.querySelectorAll(".outcome.good")) line.textContent = "";
}

for (const type of ["click", "input"]) document.addEventListener(type, clearSuccesses, { capture: true });

/** Turns one of the API's warnings into a sentence. */
export const sentence = (text) => `${text[0].toUpperCase()}${text.slice(1)}.`;
