// Calls the admin API.

import { askForToken, token } from "./token.js";

/** Gives the reply, or throws an Error whose message is fit to show. */
export async function call(name, body, seconds = 15) {
  for (;;) {
    const sent = token();
    const response = await post(name, body, sent, seconds);
    if (response.status === 401) {
      if (token() === sent) await askForToken();
      continue;
    }
    const reply = await response.json().catch(() => null);
    if (response.ok && reply) return reply;
    throw new Error(reply?.error ?? `The instance gave an unreadable answer (HTTP ${response.status}).`);
  }
}

async function post(name, body, bearer, seconds) {
  try {
    return await fetch(`/api/${name}`, {
      method: "POST",
      headers: { "Content-Type": "application/json", ...(bearer && { Authorization: `Bearer ${bearer}` }) },
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(seconds * 1000),
    });
  } catch {
    throw new Error("The instance does not answer.");
  }
}
