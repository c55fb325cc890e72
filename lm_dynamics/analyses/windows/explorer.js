// A unit's or a head's word-swap window.
const windowsIn = (layer) => layer.windows ?? layer.head_windows;

function drawWindow(at) {
  const { layer, unit, view } = at, { rows, course } = rowsAt(at, undefined, windowsIn(layer));
  const row = rows[0] ?? course.at(-1), isConstant = course.at(-1)?.far == null;
  const interval = (name, digits) => `${shown(row[name], digits)} (${shown(row[`${name}_low`], digits)} to ${shown(row[`${name}_high`], digits)})`;
  fill("unit-window-facts", !row ? [] : [
    note(row.far == null ? `This ${view.of} is constant on the text, so it has no window.`
      : `How much it changes after one token is swapped. With 95% intervals, far is ${interval("far", 3)} and the exponent ${interval("exponent", 2)}. ` +
        `It peaks at distance ${row.peak}${row.better_fit ? `, and is fitted better by ${row.better_fit === "power_law" ? "a power law" : "an exponential"}` : ""}. ` +
        (row.time_constant == null ? "" : `Its tail has a time constant of ${shown(row.time_constant, 1)} ${data.windowTokens}.`)),
    ...(isConstant ? [] : onlyAtTheEnd(at.step, "The curves are those")),
  ]);
  overTraining("unit-window-by-step", at, "Exponent of the window", [["exponent", course, "exponent"]]);
  const logarithms = unpack(layer, "window", unit.unit, lastStep);
  if (isConstant || !logarithms) return hideChart("unit-window");
  const x = logarithms.map((_, distance) => distance).slice(1);
  const mean = (control) => rowsOf(layer.window_means, "control", control).map((each) => each.logarithm);
  const traces = [
    [`this ${view.of}`, logarithms, { mode: "lines+markers", line: { color: BLUE }, marker: { size: 4 } }],
    ["the layer's mean", mean(""), { mode: "lines", line: { color: GREY } }],
    ["untrained", mean("untrained"), asControl(GREY)],
  ].map(([name, values, style]) => ({
    x, y: x.map((d) => (values[d] == null || values[d] < data.windowFloor + 0.001 ? null : 10 ** values[d])), name,
    hovertemplate: "%{x}: %{y:.2r}<extra></extra>", ...style,
  }));
  chart("unit-window", fileName({ ...at, step: lastStep }, "window"), traces, {
    xaxis: axis(`Distance from the swap (${data.windowTokens})`, { type: "log", tickvals: x.filter((d) => !(d & (d - 1))) }),
    yaxis: axis("Relative change", { type: "log", exponentformat: "none", nticks: 5 }), showlegend: true,
  }, { rows: () => [["distance", ...traces.map(({ name }) => name)], ...x.map((d, i) => [d, ...traces.map(({ y }) => y[i]?.toPrecision(2))])] });
}

parts.push({
  about: "Far is how much a swapped token still changes it at long distances, and the exponent is how steeply that falls.",
  open: (layer) => listColumns(layer, windowsIn(layer), ["far", "exponent"]),
  columns: [{ place: 45, name: "far", digits: 3 }, { place: 46, name: "exponent" }],
  boxes: [{
    place: 15, title: "Its word-swap window", draw: drawWindow,
    content: [element("div", { id: "unit-window-facts" }), chartSpace("unit-window"), chartSpace("unit-window-by-step")],
  }],
});
