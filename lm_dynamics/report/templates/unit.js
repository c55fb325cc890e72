// One unit's page. Each part gets the layer's data, the unit's row, and the step that is shown.
const fileName = ({ view, unit, step }, part) =>
  `layer-${view.layer}-unit-${unit.unit}${step == null ? "" : `-step-${step}`}-${part}`;
const onlyAtTheEnd = (step, what) => (step === lastStep ? [] : [note(`${what}${atStep(lastStep)}, the last.`)]);

function fill(id, children) {
  byId(id).replaceChildren(...children);
  byId(id).closest(".part").hidden = !children.length;
}

function drawFacts({ view, unit, step }) {
  byId("unit-title").textContent = `Layer ${view.layer}, unit ${unit.unit}${atStep(step)}${unit.role ? `: ${unit.role}` : ""}`;
  const interval = unit.ci_low == null ? "" : ` (95% interval ${shown(unit.ci_low)} to ${shown(unit.ci_high)})`;
  const speed = !unit.excluded ? `Timescale ${unit.timescale}, half-time ${shown(unit.half_time)} ${data.tokenName}${interval}`
    : `${isTooSlow(unit) ? "Too slow to fit" : "No timescale"} (${unit.excluded})`;
  byId("unit-facts").textContent = [
    speed,
    unit.slower_than_window && "slower than the window",
    unit.slow_rank != null && `rank ${unit.slow_rank} from the layer's slowest`,
    `area ${shown(unit.area, 3)}`,
    `retained ${shown(unit.retained)}`,
    unit.gate_timescale != null && `gate timescale ${shown(unit.gate_timescale, 1)}`,
  ].filter(Boolean).join(" · ");
}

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
    ? "How much its state differs after a true and a random context. From position 0 on, both read the same text."
    : `The page has no measured curve for this unit at this step${traces.length ? ", only its fit" : ", and it has no fit"}.`;
  if (!traces.length) return hideChart("unit-curve");
  chart("unit-curve", fileName(at, "curve"), traces, {
    xaxis: axis(`Position (${data.tokenName} from the onset)`), yaxis: axis("Difference (z-scores)", { rangemode: "tozero" }), shapes, showlegend: true,
  }, { rows: () => [["position", "difference", "error", "fit"], ...x.map((p, i) => [p, ...[y?.[i], error?.[i], fit(p)].map((v) => shown(v, 3))])] });
}

// `lines` are [name, rows, column, style]. A click on a point goes to that step.
function overTraining(id, at, label, lines, more = {}) {
  if (!lines.length) return hideChart(id);
  const x = data.steps.map(String), here = data.steps.indexOf(at.step);
  const values = (rows, column) => data.steps.map((step) => rows.find((row) => row.step === step)?.[column] ?? null);
  const traces = lines.map(([name, rows, column, style], i) => ({
    x, y: values(rows, column), name: asText(name), mode: "lines+markers", line: { color: SHADES[i % SHADES.length] },
    hovertemplate: "step %{x}: %{y:.2f}<extra></extra>", ...style,
  }));
  chart(id, `layer-${at.view.layer}-${id.replace("unit", `unit-${at.unit.unit}`)}`, traces, {
    xaxis: axis("Training step (not to scale)", { type: "category", nticks: 8 }), yaxis: axis(label), showlegend: true,
    shapes: [upright(here - 0.4, here + 0.4, { fillcolor: GREY, opacity: 0.2, line: { width: 0 } })], ...more,
  }, {
    rows: () => [["step", ...lines.map(([name]) => name)], ...x.map((step, i) => [step, ...traces.map((trace) => trace.y[i])])],
    onPoint: (point) => change({ step: Number(point.x) }),
  });
}

const asControl = (color) => ({ mode: "lines", line: { color, width: 1, dash: "dash" } });

function drawHistory(at) {
  const rows = [...rowsOf(at.layer.history, "unit", at.unit.unit), { ...unitsAt(at.layer, lastStep)[at.unit.unit], step: lastStep }];
  byId("unit-history").closest(".part").hidden = rows.length < 2;
  if (rows.length < 2) return;
  overTraining("unit-history", at, "Area", [
    ["area", rows, "area"],
    ["the layer's median", rowsOf(at.layer.medians), "area", asControl(BLUE)],
    ["half-time (right)", rows, "half_time", { yaxis: "y2", line: { color: RED } }],
  ], {
    yaxis: axis("Area", { rangemode: "tozero" }),
    yaxis2: axis(`Half-time (${data.tokenName})`, { overlaying: "y", side: "right", rangemode: "tozero", tickmode: "auto" }),
  });
}

// A table's rows for this unit: those of the step shown if it has any, and otherwise the last step's.
function rowsAt({ layer, unit, step }, name) {
  const course = rowsOf(layer[`${name}_by_step`], "unit", unit.unit);
  const then = step === lastStep ? [] : course.filter((row) => row.step === step);
  return then.length ? { rows: then, course, from: step } : { rows: rowsOf(layer[name], "unit", unit.unit), course, from: lastStep };
}

function drawFeatures(at) {
  const { rows, course, from } = rowsAt(at, "features");
  const verdict = (row) => (!row.selective ? "no" : row.beyond_word === false ? "through the word" : "yes");
  fill("unit-features", !rows.length ? [] : [
    note("The score is an AUC for a yes-or-no feature, and otherwise the size of the rank correlation ρ. A unit is selective if that " +
      "is clearly over the control, which is the higher of what shifted labels and an untrained model give. Within words is the score once each word's mean is taken out."),
    ...onlyAtTheEnd(from === at.step ? lastStep : at.step, "This unit's features were measured only"),
    ...listing(fileName({ ...at, step: from }, "features"), ["feature", "selective", "score", "control", "within words", "ρ"],
      rows.map((row) => [row.feature, verdict(row), shown(row.score), shown(row.control), shown(row.within_word), shown(row.correlation)])),
  ]);
  const names = [...new Set(course.map((row) => row.feature))];
  overTraining("unit-features-by-step", at, "Score (dashed: its control)", names.flatMap((name, i) => {
    const own = course.filter((row) => row.feature === name), color = SHADES[i % SHADES.length];
    return [[name, own, "score", { line: { color } }], [`${name}, control`, own, "control", { ...asControl(color), showlegend: false }]];
  }));
}

function drawEffects(at) {
  const { rows, course, from } = rowsAt(at, "effects");
  const pairs = (row) => (row.condition === "all" ? row.task : `${row.task}, ${row.condition}`);
  const verdict = (row) => (row.confirmed ? "confirmed" : row.above_chance === false ? "model at chance"
    : row.confirmed === false ? "not confirmed" : `p = ${shown(row.p, 3)}`.replace("= 0.000", "< 0.001"));
  const absent = data.hasEffects ? "This unit was not among those that were silenced." : "This was not measured. analysis=function silences each unit in turn.";
  fill("unit-effects", !rows.length ? [note(absent)] : [
    note("Accuracy with this unit silenced, and its change from the intact model's. An effect is confirmed on pairs that did not choose it.",
      course.length ? " The chart and the earlier steps have only those pairs, and p is uncorrected." : ""),
    ...onlyAtTheEnd(from === at.step ? lastStep : at.step, "This unit's effects were measured only"),
    ...listing(fileName({ ...at, step: from }, "effects"), ["pairs", "verdict", "accuracy", "change", "z"],
      rows.map((row) => [pairs(row), verdict(row), shown(row.accuracy), shown(row.change), shown(row.z, 1)])),
  ]);
  const names = [...new Set(rowsOf(at.layer.effects, "unit", at.unit.unit).map(pairs))]
    .filter((name) => course.some((row) => pairs(row) === name)).slice(0, SHADES.length);
  overTraining("unit-effects-by-step", at, "Change in accuracy", names.map((name) => [name, course.filter((row) => pairs(row) === name), "change"]));
}

function drawConnections(at) {
  const { layer, unit, step } = at, units = unitsAt(layer, step);
  if (unit.strong_projections == null) return fill("unit-connections", []);
  const table = step === lastStep ? layer.projections : layer.projections_by_step;
  const strong = (own, other, way) => rowsOf(table, own, unit.unit)
    .filter((row) => step === lastStep || row.step === step).map((row) => ({ ...row, way, other: row[other], strong: true }));
  const out = strong("source", "target", "to"), into = strong("target", "source", "from").filter((row) => row.other !== unit.unit);
  const weaker = step !== lastStep ? [] : rowsOf(layer.connections, "unit", unit.unit)
    .map((row) => ({ ...row, way: row.direction === "out" ? "to" : "from" }));
  const cells = (row) => [
    row.other === unit.unit ? "to itself" : element("span", {}, `${row.way} `, button(`unit ${row.other}`, () => follow(row.other))),
    row.strong ? "strong" : "not strong", row.gate, shown(row.z, 1), halfTime(units[row.other]), units[row.other].role ?? "",
  ];
  const rows = [out, into, weaker].flatMap((some) => some.sort((a, b) => Math.abs(b.z) - Math.abs(a.z)));
  const isListed = step === lastStep || Boolean(table) || !unit.strong_projections && !units.some((u) => u.strong_projections);
  fill("unit-connections", [
    note(`It sends ${counted(unit.strong_projections, "strong projection")} (|z| > ${data.z})`,
      isListed ? ` and receives ${into.length} from other units.` : ". They were not recorded at this step.",
      weaker.length ? " The table adds its other largest weights." : ""),
    ...(rows.length ? listing(fileName(at, "connections"), ["weight", "strength", "gate", "z", "half-time", "role"], rows.map(cells)) : []),
  ]);
}

function drawWords(at) {
  const rows = rowsOf(at.layer.passages, "unit", at.unit.unit);
  const passage = (row) => element("span", { className: "words" }, row.before ?? "", element("mark", {}, row.word ?? ""), row.after ?? "");
  fill("unit-words", !rows.length ? [] : [
    ...onlyAtTheEnd(at.step, "These were found"),
    ...listing(fileName({ ...at, step: lastStep }, "passages"), ["end", "state", "passage"], rows.map((row) => [row.end, shown(row.value), passage(row)])),
  ]);
}

function drawPassage({ layer, unit, step }) {
  const then = unpack(layer, "states", unit.unit, step), states = then ?? unpack(layer, "states", unit.unit, lastStep);
  if (!states || !data.tokens.length) return fill("unit-passage", []);
  const reach = Math.max(1, ...states.map(Math.abs));
  fill("unit-passage", data.tokens.flatMap((token, i) => {
    const span = element("span", { title: `z = ${states[i].toFixed(1)}` }, token);
    span.style.background = `rgba(${states[i] > 0 ? "215,115,0" : "40,130,210"},${(0.75 * Math.abs(states[i])) / reach})`;
    return [span, data.tokenGap];
  }));
  byId("passage-key").textContent =
    `Its ${data.site} after each token${then ? atStep(step) : `${atStep(lastStep)}, the last`}: orange above its mean, ` +
    `blue below, deepest at ${reach.toFixed(1)} standard deviations.`;
}

function drawUnit(at) {
  byId("unit").hidden = !at.unit;
  if (!at.unit) return;
  for (const draw of [drawFacts, drawCurve, drawHistory, drawFeatures, drawEffects, drawWords, drawPassage, drawConnections]) draw(at);
}
