// Builds elements. Text only ever goes in through textContent, so it cannot become markup.

export const find = (selector) => document.querySelector(selector);

export function element(tag, text = "", className = "") {
  const made = document.createElement(tag);
  made.textContent = text;
  if (className) made.className = className;
  return made;
}

export const badge = (text, tone) => element("span", text, `badge ${tone}`);
export const code = (text) => element("span", text, "code");

export function option(name) {
  const made = element("option", name);
  made.value = name;
  return made;
}

export function button(text, onClick, className = "small") {
  const made = element("button", text, className);
  made.addEventListener("click", onClick);
  return made;
}

/** Sets a text only if it differs, which spares selections and screen readers. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Replaces children only if they differ, which spares focus, selections and screen readers. */
export function update(parent, children) {
  const old = parent.childNodes;
  const same = old.length === children.length && children.every((child, i) => child.isEqualNode(old[i]));
  if (!same) parent.replaceChildren(...children);
}
