// Offers a request to try, while the page has no traffic to show.

import { find, setText } from "./dom.js";
import { token } from "./token.js";

const box = find("#example");
const command = box.querySelector("pre");
let isQuiet = false;

const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** It uses curl and this page's own address, since the reader may have no `ratekeeper` command. */
function commandFor(example) {
  // The token itself is left out, so that it is on no screen and in no shell's history.
  const bearer = token() ? ' -H "Authorization: Bearer $RATEKEEPER_ADMIN_TOKEN"' : "";
  const url = quoted(`${location.origin}/api/check`);
  return `curl ${url} -H 'Content-Type: application/json'${bearer} -d ${quoted(JSON.stringify(example))}`;
}

export function setExample(example) {
  setText(command, example ? commandFor(example) : "");
  find("#example-token").hidden = !token();
  offerExample(isQuiet);
}

export function offerExample(isWanted) {
  isQuiet = isWanted;
  box.hidden = !isQuiet || !command.textContent;
}
