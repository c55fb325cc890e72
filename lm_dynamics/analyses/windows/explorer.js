// A unit's or a head's word-swap window.
const windowsIn = (layer) => layer.windows ?? layer.head_windows;

const courseOfWindow = (at) => rowsOf(windowsIn(at.layer), "unit", at.unit.unit);
const windowAt = (at) => courseOfWindow(at).findLast((row) => at.step === lastStep || row.step === at.step);

function howFarItReaches(at) {
  const row = windowAt(at), usual = median(unitsAt(at.layer, at.step).map((unit) => unit.far));
  if (row?.far == null) return null;
  return `A swapped token changes it most ${row.peak ? `at a distance of ${row.peak}` : "at once"}` +
    (usual > 0 ? `, and far from the swap ${shown(row.far / usual, 1)} times as much as the layer's median ${at.view.of}.` : ".");
}

const windowFacts = (at, row = windowAt(at)) => (row?.far == null ? [] : [
  [`Far ${shown(row.far, 3)}${withInterval(row.far_low, row.far_high, 3)}`, "How much a swapped token still changes it, over the second half of the distances."],
  row.exponent != null && [`Exponent ${shown(row.exponent)}${withInterval(row.exponent_low, row.exponent_high)}`, "How steeply that change falls with distance, on log-log axes. 0 is flat."],
]);

function drawWindow(at) {
  const { layer, unit, view } = at, course = courseOfWindow(at);
  const row = windowAt(at) ?? course.at(-1), isConstant = course.at(-1)?.far == null;
  fill("unit-window-facts", !row ? [] : [
    note(row.far == null ? `This ${view.of} is constant on the text, so it has no window.`
      : "How much it changes after one token is swapped, as a share of its difference between unrelated passages. " +
        (row.better_fit ? `That is fitted better by ${row.better_fit === "power_law" ? "a power law" : "an exponential"}. ` : "") +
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
  says: { place: 15, sentence: howFarItReaches },
  facts: windowFacts,
  open: (layer) => listColumns(layer, windowsIn(layer), ["far", "exponent"]),
  columns: [{ place: 45, name: "far", digits: 3 }, { place: 46, name: "exponent" }],
  boxes: [{
    place: 15, title: "Its word-swap window", draw: drawWindow,
    content: [element("div", { id: "unit-window-facts" }), chartSpace("unit-window"), chartSpace("unit-window-by-step")],
  }],
});
