// Tells the parts of the page that show counts or overrides when those may have changed.

const POLL_MS = 3000;
const listeners = [];

/** Calls a listener after each change that is made here, and now and then for those made elsewhere. */
export const onChange = (listener) => listeners.push(listener);

/** Resolves when every listener has caught up. */
export const changed = () => Promise.all(listeners.map((listener) => listener()));

async function poll() {
  if (!document.hidden && !document.querySelector("dialog[open]")) await changed();
  setTimeout(poll, POLL_MS);
}

setTimeout(poll, POLL_MS);
