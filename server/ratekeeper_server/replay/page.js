// Draws the report's plots. Times are in UTC, as in its tables.
(() => {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const axis = {
    stroke: () => colour("--quiet"),
    grid: { stroke: () => colour("--line"), width: 1 },
    ticks: { stroke: () => colour("--line"), width: 1 },
  };
  // The least step for each form, the form, and what a tick adds when it starts a new year or day.
  const date = "\n{YYYY}-{MM}-{DD}";
  const ticks = [
    [86400, "{YYYY}-{MM}-{DD}", null, null, null, null, null, null, 1],
    [60, "{HH}:{mm}", date, null, date, null, null, null, 1],
    [1, "{HH}:{mm}:{ss}", date, null, date, null, null, null, 1],
    [0.001, "{mm}:{ss}.{fff}", date, null, date, null, null, null, 1],
  ];
  const series = (label, name) => ({
    label,
    stroke: () => colour(name),
    fill: () => colour(name) + "22",
    width: 1.5,
    points: { show: false },
    paths: uPlot.paths.stepped({ align: 1 }),
  });

  for (const place of document.querySelectorAll(".plot")) {
    const { start_s, step_s, requests, refused } = JSON.parse(place.dataset.timeline);
    // One more point closes the last step.
    const counts = [requests, refused].map((each) => [...each, each.at(-1)]);
    const times = counts[0].map((_, index) => start_s + index * step_s);
    const size = () => ({ width: place.clientWidth, height: 220 });
    const step = step_s < 60 ? `${step_s} s` : step_s < 3600 ? `${step_s / 60} min` : `${step_s / 3600} h`;
    const options = {
      ...size(),
      padding: [10, 40, 0, 0],
      tzDate: (time) => uPlot.tzDate(new Date(time * 1000), "Etc/UTC"),
      scales: { y: { range: (_, __, most) => [0, Math.max(most, 1) * 1.05] } },
      axes: [{ ...axis, space: 90, values: ticks }, { ...axis, size: 64, label: `per ${step}` }],
      series: [
        { label: "UTC", value: "{YYYY}-{MM}-{DD} {HH}:{mm}:{ss}" },
        series("requests", "--requests"),
        series("refused", "--refused"),
      ],
    };
    const plot = new uPlot(options, [times, ...counts], place);
    addEventListener("resize", () => plot.setSize(size()));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
  }
})();
