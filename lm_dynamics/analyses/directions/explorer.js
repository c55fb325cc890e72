// A direction's page: how it forgets, beside its controls, and what holding it costs.
function whatTheDirectionDoes({ unit, step }) {
  const verdict = unit.kind === "fast" ? "" : unit.learned ? ", and it is clearly learned" : ", and it is not shown to be learned";
  return `${itInTheEnd(step)} is one of the layer's ${unit.kind}est combinations of units: on average it holds ${percent(unit.area)} of a context's effect ` +
    `after the onset, against ${percent(unit.untrained_area)} in an untrained model${verdict}.`;
}

function directionFacts({ unit }) {
  const beside = (name, digits) => `${shown(unit[name], digits)}${withInterval(unit[`${name}_low`], unit[`${name}_high`], digits)}, ` +
    `untrained ${shown(unit[`untrained_${name}`], digits)}`;
  return [
    [`Held-out area ${beside("area")}`, "The share of the difference between a true and a random context that remains on average after the onset, where the same text follows both. The direction was fitted on other trials."],
    unit.second_text_area != null && [`On the second text ${beside("second_text_area")}`, "The same area, on a text that played no part in the fit."],
    unit.far != null && [`Far ${beside("far", 3)}`, "How much a swapped token still changes it, over the second half of the distances."],
    unit.exponent != null && [`Exponent ${beside("exponent")}`, "How steeply that change falls with distance, on log-log axes. 0 is flat."],
    unit.kind === "slow" && [unit.learned ? "Learned" : "Not shown to be learned", "A learned direction's area and far are clearly over an untrained model's, and its window falls with distance."],
  ];
}

// `skipped` values at the start of each curve are left out: distance 0 has no place on a log axis.
function drawDirection(at, measure, placesOf, layout, skipped = 0) {
  const id = `unit-direction-${measure}`, rows = rowsOf(at.layer[`direction_${measure}`]);
  const lines = rows.filter((row) => row.name === at.unit.unit || typeof row.name === "string");
  byId(id).closest(".part").hidden = !lines.length;
  if (!lines.length) return;
  const x = placesOf(lines[0].values).slice(skipped);
  const traces = lines.map(({ name, values }, i) => ({
    x, y: values.slice(skipped), name: i ? name : "this direction", hovertemplate: "%{x}: %{y:.3f}<extra></extra>",
    ...(i ? asControl([RED, GREY][i - 1]) : { mode: "lines+markers", line: { color: BLUE } }),
  }));
  chart(id, fileName(at, measure), traces, { ...layout, showlegend: true },
    { rows: () => [["position", ...traces.map(({ name }) => name)], ...x.map((place, i) => [place, ...traces.map(({ y }) => y[i])])] });
}

function drawDirectionCost({ layer, unit }) {
  fill("unit-direction-cost", rowsOf(layer.direction_costs, "unit", unit.unit).map((row) => element("p", {},
    `Held at its mean, it changes the loss by ${shown(row.cost, 4)} nats a token${withInterval(row.ci_low, row.ci_high, 4)}. ` +
    `${row.draws} random directions of the same variance cost ${shown(row.random_low, 4)} to ${shown(row.random_high, 4)}, ` +
    `and it ranks ${row.rank} of ${row.draws + 1}: ${row.verdict.replace("groups", "directions")}.`)));
}

// What a direction tracks is shown by the parts that do so for units, under their tables' names.
if (data.tables.includes("direction_features")) for (const part of featureParts) part.shownFor = [...part.shownFor, "direction"];
parts.unshift({
  about: "Directions are numbered from the slowest to the fastest.",
  says: { place: 10, sentence: whatTheDirectionDoes },
  columns: [{ place: 10, name: "area" }, { place: 11, name: "untrained_area", label: "untrained" },
    { place: 12, name: "learned", cell: (unit) => (unit.learned ? "yes" : "no") }, { place: 30, name: "far", digits: 3 }],
  kinds: [...["slow", "fast"].map((name) => ({ place: 10, name, has: (unit) => unit.kind === name })),
    { place: 11, name: "learned", has: (unit) => unit.learned }],
  boxes: [
    { place: 10, title: "How it forgets", content: [chartSpace("unit-direction-difference")],
      draw: (at) => drawDirection(at, "difference", () => data.directionPositions, {
        xaxis: axis(`Position (${data.tokenName} from the onset)`), yaxis: axis("Relative difference", { rangemode: "tozero" }) }) },
    { place: 11, title: "Its word-swap window", content: [chartSpace("unit-direction-window")],
      draw: (at) => drawDirection(at, "window", (values) => [...values.keys()], {
        xaxis: axis(`Distance from the swap (${data.tokenName})`, { type: "log", dtick: Math.log10(2), tickformat: ".0f" }), yaxis: axis("Window", { type: "log", tickformat: ".1~g", nticks: 6 }) }, 1) },
    { place: 20, title: "What holding it costs", draw: drawDirectionCost, isWide: true, content: [element("div", { id: "unit-direction-cost" })] },
  ],
  facts: directionFacts,
  epithet: (unit) => (unit.learned ? "slow and learned" : unit.kind),
  open: (layer) => Object.assign(layer, { units: layer.directions, unit_features: layer.direction_features, unit_passages: layer.direction_passages }),
});
