// How long each unit remembers: the map, and a unit's curve and its state through a passage.
const isTooSlow = (unit) => unit.half_time == null && unit.speed === "long";
const halfTime = (unit) => (isTooSlow(unit) ? "too slow to fit" : shown(unit.half_time));

const WHY_UNFITTED = { dead: "It is constant on the text.", counter: "It counts tokens, which only makes it seem slow." };

function howItForgets({ view, layer, unit, step }) {
  if (unit.slow_rank == null) return WHY_UNFITTED[unit.excluded] ?? `How fast it forgets could not be measured (${unit.excluded}).`;
  const ranked = unitsAt(layer, step).filter((each) => each.slow_rank != null).length;
  const rank = step === lastStep && String([unit.layer, unit.unit]) === String(data.slowest) ? `is the model's slowest ${view.of}`
    : unit.slow_rank === 1 ? `is its layer's slowest ${view.of}` : `ranks ${unit.slow_rank} of ${ranked} in its layer, from the slowest`;
  const kept = `${percent(unit.retained)} of a context's effect after ${data.positions.at(-1)} ${data.tokenName}`;
  return isTooSlow(unit) ? `It still holds ${kept}, and ${rank}.`
    : `It does half of its forgetting in ${shown(unit.half_time, 1)} ${data.tokenName}${unit.slower_than_window ? `, though it still holds ${kept}` : ""}, and ${rank}.`;
}

const timescaleFacts = ({ unit }) => [
  [!unit.excluded ? `Timescale ${unit.timescale}, half-time ${shown(unit.half_time)} ${data.tokenName}${withInterval(unit.ci_low, unit.ci_high)}`
    : `${isTooSlow(unit) ? "Too slow to fit" : "No timescale"} (${unit.excluded})`,
  "The half-time is where a curve fitted to the difference below has fallen by half. The timescale is that, rounded down."],
  unit.area != null && [`Area ${shown(unit.area, 3)}, retained ${shown(unit.retained)}${unit.slower_than_window ? " (slower than the window)" : ""}`,
    "The share of the difference that remains on average after the onset, and the share at the window's end."],
  !unit.excluded && [`R² ${shown(unit.r_squared)}`, "The share of the measured curve's variance that the fit explains."],
  unit.gate_timescale != null && [`Gate timescale ${shown(unit.gate_timescale, 1)}`, "What its gate alone implies: −1 / ln of the share of its state that it keeps on average."],
];

const linkToSlowest = ([layer, unit] = data.slowest) => (data.layers[data.studiedKind]?.[layer]
  ? [element("a", { href: `#explorer&layers=all&layer=${layer}&unit=${unit}` }, `The model's slowest is ${data.studiedKind} ${unit} of layer ${layer}.`)] : []);

function drawCurve(at) {
  const { layer, unit, step } = at, x = data.positions, traces = [];
  const y = unpack(layer, "difference", unit.unit, step), error = unpack(layer, "error", unit.unit, step);
  const shapes = [upright(0, 0, { line: { color: GREY, width: 1, dash: "dot" } })];
  const fit = (p) => (unit.excluded ? null : unit.fit_L / (1 + Math.exp(-unit.fit_k * (p - unit.fit_x0))) + unit.fit_d);
  if (y) {
    traces.push(...band(x, ...[-1.96, 1.96].map((z) => y.map((value, i) => value + z * error[i]))),
      { x, y, name: "measured (95% band)", mode: "markers", marker: { color: BLUE, size: 5 }, hovertemplate: "%{x}: %{y:.2f}<extra></extra>" });
  }
  if (!unit.excluded) {
    const fine = Array.from({ length: 201 }, (_, i) => x[0] + (i * (x.at(-1) - x[0])) / 200);
    traces.push({ x: fine, y: fine.map(fit), name: "fit", mode: "lines", line: { color: GREY, width: 2 }, hoverinfo: "skip" });
    shapes.push(upright(unit.half_time, unit.half_time, { line: { color: RED, width: 1.5 }, name: "half-time", showlegend: true }));
  }
  if (unit.ci_low != null) shapes.push(upright(unit.ci_low, unit.ci_high, { fillcolor: RED, opacity: 0.18, line: { width: 0 } }));
  byId("curve-key").textContent = y
    ? "How much its state differs after a true and a random context. From the onset, position 0, both read the same text."
    : `The page has no measured curve for this ${data.studiedKind} at this step${traces.length ? ", only its fit" : ", and it has no fit"}.`;
  if (!traces.length) return hideChart("unit-curve");
  chart("unit-curve", fileName(at, "curve"), traces, {
    xaxis: axis(`Position (${data.tokenName} from the onset)`), yaxis: axis("Difference (z-scores)", { rangemode: "tozero" }), shapes, showlegend: true,
  }, { rows: () => [["position", "difference", "error", "fit"], ...x.map((p, i) => [p, ...[y?.[i], error?.[i], fit(p)].map((v) => shown(v, 3))])] });
}

function drawPassage({ layer, unit, step }) {
  const then = unpack(layer, "state", unit.unit, step), states = then ?? unpack(layer, "state", unit.unit, lastStep);
  if (!states || !data.tokens.length) return fill("unit-passage", []);
  // A head has a distance from its mean, which is never near 0. A channel has a sign.
  const isLength = data.studiedKind === "head" && Math.min(...states) >= 0;
  const reach = Math.max(1, ...states.map(Math.abs)), least = isLength ? Math.min(...states) : 0;
  fill("unit-passage", data.tokens.flatMap((token, i) => {
    const span = element("span", { title: `z = ${states[i].toFixed(1)}` }, token);
    span.style.background = `rgba(${states[i] > 0 ? "215,115,0" : "40,130,210"},${(0.75 * Math.abs(states[i] - least)) / (reach - least || 1)})`;
    return [span, data.tokenGap];
  }));
  const when = `after each token${then ? atStep(step) : `${atStep(lastStep)}, the last`}`;
  byId("passage-key").textContent = isLength
    ? `How far its output is from its mean ${when}: palest at ${least.toFixed(1)} and deepest at ${reach.toFixed(1)} times the usual distance.`
    : `Its ${data.site} ${when}: orange above its mean, blue below, deepest at ${reach.toFixed(1)} standard deviations.`;
}

// Units are spread out by area and retained, unless another part's `onMap` gives them places.
let mapped = {};
function drawMap(at) {
  const { view, layer, unit: chosen, step, listed } = at;
  const { placeOf, titles, symbolOf, shapes, legend } = Object.assign({
    placeOf: (unit) => [unit.area, unit.retained], titles: ["Area", "Retained"], symbolOf: () => null, shapes: [], legend: [],
  }, ...parts.map((part) => part.onMap?.(at)));
  const dots = (some, marker) => ({
    x: some.map((u) => placeOf(u)[0]), y: some.map((u) => placeOf(u)[1]), customdata: some.map((u) => u.unit),
    text: some.map((u) => `${data.studiedKind} ${u.unit}, half-time ${halfTime(u)} ${epithet(u)}`), mode: "markers", hoverinfo: "text",
    marker: {
      size: some.map((u) => (symbolOf(u) ? 12 : listed.length > 700 ? 5 : 7)),
      symbol: some.map((u) => symbolOf(u) ?? "circle"),
      opacity: 1, line: { width: 0.5, color: GREY }, ...marker,
    },
  });
  // The dots are slow to draw, so a new selection changes only the shapes.
  const key = [layer.number, step, listed.map((unit) => unit.unit).sort()].join();
  if (key !== mapped.key) {
    const ranked = listed.filter((u) => u.slow_rank != null).sort((a, b) => b.slow_rank - a.slow_rank);
    const cmax = unitsAt(layer, step).reduce((most, u) => Math.max(most, u.half_time ?? 0), 1);
    const colorbar = { title: { text: `Half-time (${data.tokenName})`, side: "right" }, thickness: 10, outlinewidth: 0 };
    const color = ranked.map((u) => u.half_time ?? cmax);
    mapped = { key, traces: [dots(listed.filter((u) => u.slow_rank == null), { color: "#C4C4C4" }), dots(ranked, { color, colorscale: "Viridis", cmin: 0, cmax, colorbar })] };
  }
  const span = (i) => {
    const values = unitsAt(layer, step).map((unit) => placeOf(unit)[i]).filter((value) => value != null).sort((a, b) => a - b);
    const margin = 0.06 * (values.at(-1) - values[0] || 1);
    return { range: [values[0] - margin, values.at(-1) + margin] };
  };
  const [xanchor, yanchor] = chosen ? placeOf(chosen) : [];
  const ring = { type: "circle", xsizemode: "pixel", ysizemode: "pixel", xanchor, yanchor, x0: -10, x1: 10, y0: -10, y1: 10, line: { color: RED } };
  chart("unit-map", `layer-${layer.number}-map`, mapped.traces, {
    xaxis: axis(titles[0], span(0)), yaxis: axis(titles[1], span(1)), showlegend: false, uirevision: `${layer.number} ${step}`,
    shapes: [...shapes, ...(xanchor == null ? [] : [ring])],
    dragmode: matchMedia("(any-pointer: coarse)").matches ? false : "zoom",
  }, {
    rows: () => [["unit", ...titles], ...listed.map((unit) => [unit.unit, ...placeOf(unit)])],
    onPoint: (point) => change({ layer: layer.number, unit: point.customdata }),
  });
  byId("map-key").textContent = [
    view.layers && `The map is of layer ${layer.number}.`,
    ...legend,
    `Grey dots have no timescale, and ${data.studiedKind}s too slow to fit have the top colour.`,
  ].filter(Boolean).join(" ");
}

if (data.positions) parts.push({
  about: linkToSlowest(),
  says: { place: 10, sentence: howItForgets },
  columns: [
    // Units that are too slow to fit come before every half-time, in order of area.
    { place: 10, name: "half_time", label: "half-time", cell: halfTime, sortBy: (unit) => (isTooSlow(unit) ? 1e6 + unit.area : unit.half_time) },
    { place: 40, name: "area", digits: 3 }, { place: 41, name: "retained" }, { place: 42, name: "r_squared", label: "R²" },
  ],
  kinds: ["long", "medium", "short", "counter", "dead", "excluded"].map((name) => (
    { place: 10, name, has: (unit) => [unit.speed, unit.excluded, unit.excluded && "excluded"].includes(name) })),
  boxes: [
    { place: 10, title: "How it forgets", draw: drawCurve, content: [quiet("curve-key"), chartSpace("unit-curve")] },
    { place: 90, title: "Reading a passage", draw: drawPassage, isWide: true, content: [quiet("passage-key"), element("p", { id: "unit-passage" })] },
  ],
  facts: timescaleFacts,
  drawMap,
});
