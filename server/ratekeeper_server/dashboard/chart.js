// Draws traffic over time with uPlot.

import { find } from "./dom.js";
import { clock, compact, count } from "./format.js";

const HEIGHT = 210;
const box = find("#chart");

// A function, so that a redraw follows a change between light and dark.
const colour = (name, alpha = "") => () => getComputedStyle(box).getPropertyValue(`--${name}`).trim() + alpha;

const line = (label, name, more) => ({
  label,
  stroke: colour(name),
  fill: colour(name, "1f"),
  width: 1.5,
  points: { show: false },
  value: (_, number) => (number === null ? "–" : count(number)),
  ...more,
});

const axis = (more) => ({
  stroke: colour("muted"),
  font: "11px system-ui, sans-serif",
  grid: { stroke: colour("line"), width: 1 },
  ticks: { show: false },
  ...more,
});

const plot = new uPlot(
  {
    width: box.clientWidth,
    height: HEIGHT,
    padding: [8, 24, 0, 0],
    cursor: { y: false, drag: { x: false, y: false } },
    scales: { y: { range: (_, __, highest) => [0, Math.max(5, highest * 1.1)] } },
    series: [
      { label: "Time", value: (_, at) => (at === null ? "–" : clock(at)) },
      line("Allowed", "allowed"),
      line("Refused", "refused"),
      line("Would refuse", "shadow", { dash: [4, 3], fill: undefined }),
      line("Failed", "text", { width: 2.5 }),
      line("Without Redis", "warn", { dash: [2, 3], fill: undefined }),
    ],
    axes: [
      axis({ size: 26, space: 80, values: (_, ticks) => ticks.map(clock) }),
      axis({ size: 44, values: (_, ticks) => ticks.map((tick) => compact(tick)) }),
    ],
  },
  [[], [], [], [], [], []],
  box,
);

export function draw([times, allowed, refused, ...rare]) {
  // A line of zeros would only hide the others, and its name would suggest trouble.
  const areSeen = rare.map((column) => column.some(Boolean));
  plot.setData([times, allowed, refused, ...rare.map((column, i) => (areSeen[i] ? column : column.map(() => null)))]);
  [...box.querySelectorAll(".u-series")].slice(-rare.length).forEach((entry, i) => (entry.hidden = !areSeen[i]));
}

new ResizeObserver(() => plot.setSize({ width: box.clientWidth, height: HEIGHT })).observe(box);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
