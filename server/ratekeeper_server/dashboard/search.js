// Runs a search as it is typed.

const PAUSE_MS = 150;

/** On a phone the field may be the last thing on the screen, so its section is brought into view. */
export function onSearch(field, run) {
  let typing = 0;
  field.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(async () => {
      await run();
      if (document.activeElement === field) field.closest("section").scrollIntoView({ block: "nearest" });
    }, PAUSE_MS);
  });
}
