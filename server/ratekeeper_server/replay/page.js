// Draws the report's plots. Times are in UTC, as in its tables.
(() => {
  const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  const axis = {
    stroke: () => colour("--quiet"),
    grid: { stroke: () => colour("--line"), width: 1 },
    ticks: { stroke: () => colour("--line"), width: 1 },
  };
  // uPlot's time scale works in the reader's zone, and skips or repeats an hour when the clocks
  // change there. So the axis has plain numbers of seconds, which are only written as times.
  const utc = (seconds) => new Date(seconds * 1000).toISOString().slice(0, 19).split("T");
  const DAY = 86400;
  const incrs = [
    ...[1, 60].flatMap((unit) => [1, 2, 5, 10, 15, 30].map((count) => count * unit)),
    ...[1, 2, 3, 6, 12].map((hours) => hours * 3600),
    ...[1, 2, 7, 14, 28, 91, 182, 364, 1820, 7280, 29120].map((days) => days * DAY),
  ];
  const ticks = (_plot, splits, _axis, _space, step) =>
    splits.map(utc).map(([date, time], index, all) => {
      if (step >= DAY) return date;
      const clock = step < 60 ? time : time.slice(0, 5);
      return date === all[index - 1]?.[0] ? clock : `${clock}\n${date}`;
    });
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
      scales: { x: { time: false }, y: { range: (_, __, most) => [0, Math.max(most, 1) * 1.05] } },
      axes: [{ ...axis, space: 90, incrs, values: ticks }, { ...axis, size: 64, label: `per ${step}` }],
      series: [
        { label: "UTC", value: (_, time) => (time == null ? "--" : utc(time).join(" ")) },
        series("requests", "--requests"),
        series("refused", "--refused"),
      ],
    };
    const plot = new uPlot(options, [times, ...counts], place);
    addEventListener("resize", () => plot.setSize(size()));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => plot.redraw());
  }
})();
