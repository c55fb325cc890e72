// A unit's role and connections, and the graph on the map.
function drawConnections(at) {
  const { layer, unit, step } = at, units = unitsAt(layer, step);
  if (unit.strong_projections == null) return fill("unit-connections", []);
  const table = step === lastStep ? layer.projections : layer.projections_over_training;
  const strong = (end, other, way) => rowsOf(table, end, unit.unit)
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

// Only the studied layer has an MDS map, and only the last step has a graph.
function graphOnMap({ layer, unit: chosen, step, listed }) {
  const symbolOf = (unit) => ({ controller: "triangle-up", integrator: "square" })[unit.role];
  const roles = listed.some(symbolOf) && "Triangles are controllers, and squares integrators.";
  if (!("map_x" in layer.units)) return { symbolOf, legend: [roles] };
  const placeOf = ({ unit }) => [layer.units.map_x[unit], layer.units.map_y[unit]];
  const edges = step === lastStep ? rowsOf(layer.edges) : [];
  const lines = (some, color, width) => some.length ? [{
    type: "path", layer: "below", line: { color, width },
    path: some.map((edge) => `M${placeOf({ unit: edge.source })}L${placeOf({ unit: edge.target })}`).join(""),
  }] : [];
  const selected = edges.filter((edge) => [edge.source, edge.target].includes(chosen?.unit));
  return {
    symbolOf, placeOf, titles: ["MDS dimension 1", "MDS dimension 2"],
    shapes: [...lines(edges, "rgba(140,148,157,0.3)", 0.7), ...lines(selected, RED, 1.2)],
    legend: [
      `Units with similar outgoing weights${atStep(lastStep)} lie close together.`,
      edges.length && "Lines are the layer's largest weights, which make the graph of the core; the selected unit's are orange.",
      roles,
    ],
  };
}

const ROLES = {
  controller: "It is a controller: it belongs to the layer's densest core of large weights.",
  integrator: "It is an integrator: a slow unit whose outgoing weights lie near the layer's mean.",
};

if (data.z != null) parts.push({
  says: { place: 50, sentence: ({ unit }) => ROLES[unit.role] },
  facts: ({ unit }) => [unit.strong_projections != null && [
    `Strong ${unit.strong_projections}${unit.core_number == null ? "" : `, core ${unit.core_number}`}`,
    `Its weights to the layer's gates that are over ${data.z} standard deviations (z), and its core number in the graph of the largest weights.`]],
  columns: [
    { place: 30, name: "role", isAscending: true },
    { place: 50, name: "strong_projections", label: "strong", digits: 0 }, { place: 51, name: "core_number", label: "core", digits: 0 },
  ],
  kinds: ["controller", "integrator"].map((name) => ({ place: 20, name, label: `${name}s`, has: (unit) => unit.role === name })),
  boxes: [{ place: 50, title: "Its connections", draw: drawConnections, content: [element("div", { id: "unit-connections" })] }],
  epithet: (unit) => unit.role,
  onMap: graphOnMap,
});
