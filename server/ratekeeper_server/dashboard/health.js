// Shows the server's judgement of health, which `doctor` shares. The page judges nothing itself.

import { badge, code, element, find, setText, update } from "./dom.js";
import { count, duration, plural } from "./format.js";
import { table } from "./table.js";

const TONES = { problem: "bad", warning: "warn" };
let shown = [];

const showInstances = table(find("#instances"), {
  stacked: true,
  key: ({ name }) => name,
  columns: [
    { title: "Instance", cell: ({ name }) => name },
    { title: "Health", cell: ({ flags }) => flags },
    { title: "Version", cell: ({ version }) => version },
    { title: "Rules", cell: ({ rules_versions, xds }) => [...rules_versions, ...(xds.version ? [`xDS ${xds.version}`] : [])].map(code) },
    { title: "Workers", kind: "number", cell: ({ workers }) => count(workers) },
    { title: "Up for", kind: "number", cell: ({ uptime }) => duration(Math.round(uptime)) },
  ],
});

function flags({ name, status, silent_for }, findings) {
  const time = duration(Math.round(silent_for));
  if (status === "stopped") return [badge(`stopped ${time} ago`, "hint")];
  if (status === "silent") return [badge(`silent for ${time}`, "warn")];
  if (status === "unknown") return [badge("unknown without Redis", "warn")];
  const own = findings.filter(({ instances }) => instances.includes(name));
  return own.length ? own.map(({ flag, level }) => badge(flag, TONES[level])) : [badge("healthy", "good")];
}

function paragraph({ level, finding, fix }) {
  const made = element("p", `${finding}.`, `problem ${TONES[level]}`);
  if (fix) made.append(" ", element("span", `To fix: ${fix}.`, "hint"));
  return made;
}

function showFindings(findings, status) {
  const list = find("#problems");
  // Counts change every second. A screen reader is interrupted only for another kind of trouble.
  const kinds = JSON.stringify(findings.map(({ flag, level }) => [flag, level]));
  list.setAttribute("aria-live", kinds === list.dataset.kinds ? "off" : "assertive");
  list.dataset.kinds = kinds;
  update(list, findings.map(paragraph));
  const pill = find("#status");
  pill.className = `badge ${TONES[findings[0]?.level] ?? "good"}`;
  setText(pill, status);
}

/** The findings come with the worst first. */
export function showHealth({ instances, findings }) {
  const running = instances.filter(({ status }) => status === "running");
  const [worst, ...others] = findings;
  const more = others.length ? ` · ${count(others.length)} more` : "";
  document.body.classList.remove("outdated");
  showFindings(findings, worst ? (worst.flag || worst.check) + more : `Live · ${plural(running.length, "instance")}`);
  shown = [...running, ...instances.filter(({ status }) => status !== "running")];
  showInstances(shown.map((instance) => ({ ...instance, flags: flags(instance, findings) })));
}

export function showOffline(error) {
  document.body.classList.add("outdated");
  showFindings([{ level: "problem", finding: `${error.message} The figures below are old. Trying again` }], "Offline");
  showInstances(shown.map((instance) => ({ ...instance, flags: [badge("unknown", "warn")] })));
}
