// Keeps the page up to date.

import { call } from "./api.js";
import { showCallers } from "./callers.js";
import { showHealth, showOffline } from "./health.js";
import { record, since } from "./history.js";
import { loadOverrides } from "./overrides.js";
import { loadRules } from "./rules.js";
import { showTraffic } from "./traffic.js";

let lastState = null;

async function refresh() {
  const overview = await call("overview", { since: since() }, 5);
  record(overview);
  showTraffic(overview);
  showCallers(overview);
  showHealth(overview);
  // The long lists are fetched at the start, after a reload of the rules, and after an outage.
  const state = JSON.stringify([overview.redis_ok, overview.instances.map((each) => each.rules_versions)]);
  if (state !== lastState) {
    lastState = state;
    loadRules();
    loadOverrides();
  }
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } catch (error) {
    lastState = null;
    showOffline(error);
  }
  setTimeout(poll, 1000);
}

poll();
