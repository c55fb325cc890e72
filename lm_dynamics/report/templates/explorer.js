// The explorer's view, and its list and map. The address holds the view, and all else follows it.
const DEFAULTS = { layer: data.studiedLayer, unit: null, step: lastStep, show: "", units: "", sort: "-half_time" };
const COLUMNS = [
  ["unit", "unit", 0], ["half_time", "half-time"], // a phone has room for these and the next two
  ...(data.hasFeatures ? [["tracks", lastStep == null ? "tracks" : "tracks in the end"]] : []),
  ...(data.z == null ? [] : [["role", "role"]]),
  ["area", "area", 3], ["retained", "retained"], ["r_squared", "R²"],
  ...(data.z == null ? [] : [["strong_projections", "strong", 0], ["core_number", "core", 0]]),
];
const ROW_HEIGHT = 26, MOST_ROWS = 160; // only so many rows are on the page at once
const list = byId("unit-list"), grid = list.querySelector("table");
let view = DEFAULTS, listed = [];

// ---- The view

// Whatever an address gets wrong falls back to its default.
function readView() {
  const given = new URLSearchParams(address().view);
  const number = (key) => (/^\d+$/.test(given.get(key)) ? Number(given.get(key)) : null);
  const among = (key, value, allowed) => (allowed.includes(value) ? value : DEFAULTS[key]);
  return {
    layer: among("layer", number("layer"), Object.keys(data.layers).map(Number)),
    unit: number("unit"),
    step: among("step", number("step"), data.steps),
    show: among("show", given.get("show"), [...byId("kind-filter").options].map((option) => option.value)),
    units: given.get("units") ?? "",
    sort: among("sort", given.get("sort"), COLUMNS.flatMap(([name]) => [name, `-${name}`])),
  };
}

// A run of one `gesture`, such as typing or dragging, is one step for the Back button.
let lastGesture = null;
async function change(changes, gesture = null) {
  const isNew = !gesture || gesture !== lastGesture;
  view = { ...view, ...changes };
  lastGesture = gesture;
  lastPlace = "explorer";
  if (!(await draw(["layer", "show", "units"].some((key) => key in changes)))) return;
  const kept = Object.entries(view).filter(([key, value]) => key === "layer" || value !== DEFAULTS[key]);
  const hash = `#explorer&${new URLSearchParams(kept)}`;
  try {
    if (hash !== location.hash) history[isNew ? "pushState" : "replaceState"](null, "", hash);
  } catch {} // a sandboxed frame has no history
}

// The button that was pressed is about to be replaced, so the focus moves to the title.
async function follow(unit) {
  await change({ unit });
  byId("unit-title").focus();
}

// "3, 17, 20-25" as [from, to] pairs, or what is wrong with it.
function readRanges(text, width) {
  const parts = text.normalize("NFKC").replace(/\s*(?:[-–—−]|\bto\b)\s*/g, "-").split(/[\s,;]+/).filter(Boolean);
  const ranges = parts.map((part) => part.match(/^(\d+)(?:-(\d+))?$/)).map((found) => found && [+found[1], +(found[2] ?? found[1])]);
  const wrong = ranges.findIndex((range) => !range || range[0] > range[1]);
  if (wrong >= 0) return { problem: `"${parts[wrong]}" is not a unit or a range. Type, for example, 3, 17, 20-25.` };
  const beyond = ranges.find(([from]) => from >= width);
  return beyond ? { problem: `There is no unit ${beyond[0]}: this layer has units 0 to ${width - 1}.` } : { ranges };
}

const isOfKind = (unit, kind) =>
  !kind || [unit.role, unit.speed, unit.excluded, unit.excluded && "excluded", unit.tracks && "selective", unit.confirmed && "confirmed"].includes(kind);

// Units that are too slow to fit come before every half-time, in order of area.
function inOrder(a, b) {
  const name = view.sort.replace("-", "");
  const [x, y] = [a, b].map((unit) => (name === "half_time" && isTooSlow(unit) ? 1e6 + unit.area : unit[name] === "" ? null : unit[name]));
  if (x == null || y == null) return (x == null) - (y == null); // missing values go last
  return (x < y ? -1 : x > y ? 1 : 0) * (view.sort.startsWith("-") ? -1 : 1);
}

// The selected unit is always in the list. A new filter that it fails selects the first match, but
// a step or a connection may lead outside the filter. False if a later view overtook this one.
async function draw(isRefiltered = false) {
  const asked = view;
  byId("explorer").ariaBusy = "true";
  const layer = await openLayer(view.layer);
  if (asked !== view) return false;
  const step = layer.history ? view.step : lastStep, units = unitsAt(layer, step);
  const { ranges, problem } = readRanges(view.units, units.length);
  const named = problem ? [] : units.filter((u) => !ranges.length || ranges.some(([from, to]) => from <= u.unit && u.unit <= to));
  const matches = named.filter((unit) => isOfKind(unit, view.show)).sort(inOrder);
  let unit = units[view.unit];
  if (!unit || (isRefiltered && !matches.includes(unit))) unit = matches[0] ?? (named.length === 1 ? named[0] : null);
  view.unit = unit?.unit ?? null;
  const isExtra = unit && !matches.includes(unit);
  listed = isExtra ? [...matches, unit].sort(inOrder) : matches;

  byId("unit-count").textContent = problem ??
    `${matches.length.toLocaleString("en")} of ${counted(units.length, "unit")}${atStep(step)}${isExtra ? `, and unit ${unit.unit}, which is selected` : ""}`;
  byId("unit-filter").ariaInvalid = String(Boolean(problem));
  drawControls(layer, step);
  drawList();
  drawMap(layer, unit, step);
  drawUnit({ view, layer, unit, step });
  byId("explorer").ariaBusy = "false";
  return true;
}

function drawControls(layer, step) {
  byId("layer-filter").value = view.layer;
  byId("kind-filter").value = view.show;
  if (byId("unit-filter").value !== view.units) byId("unit-filter").value = view.units;
  if (step == null) return;
  const text = step.toLocaleString("en");
  Object.assign(byId("step-control"), { value: data.steps.indexOf(step), ariaValueText: text, disabled: !layer.history });
  byId("step-shown").textContent = text;
}

// ---- The list

function drawList() {
  for (const heading of grid.tHead.rows[0].cells) {
    heading.ariaSort = { [heading.dataset.name]: "ascending", [`-${heading.dataset.name}`]: "descending" }[view.sort] ?? null;
  }
  grid.ariaRowCount = listed.length + 1;
  const top = ROW_HEIGHT * listed.findIndex((unit) => unit.unit === view.unit), room = list.clientHeight - grid.tHead.offsetHeight;
  const scroll = Math.max(0, Math.min(Math.max(list.scrollTop, top + ROW_HEIGHT - room), top));
  drawRows(scroll);
  list.scrollTop = scroll;
}

let firstRow = 0;
const firstRowFor = (scroll) => Math.max(0, Math.min(listed.length - MOST_ROWS, Math.round(scroll / ROW_HEIGHT) - MOST_ROWS / 2));

function drawRows(scroll) {
  firstRow = firstRowFor(scroll);
  const rows = listed.slice(firstRow, firstRow + MOST_ROWS).map((unit, i) => {
    const cells = COLUMNS.map(([name, , digits]) => element("td", {}, name === "half_time" ? halfTime(unit) : shown(unit[name], digits)));
    const row = element("tr", { id: `row-${unit.unit}`, ariaRowIndex: firstRow + i + 2, ariaSelected: String(unit.unit === view.unit) }, ...cells);
    row.dataset.unit = unit.unit;
    return row;
  });
  grid.tBodies[0].replaceChildren(...rows);
  grid.style.setProperty("--above", `${ROW_HEIGHT * firstRow}px`);
  grid.style.setProperty("--below", `${ROW_HEIGHT * (listed.length - firstRow - rows.length)}px`);
  grid.setAttribute("aria-activedescendant", `row-${view.unit}`);
}

function moveInList(event) {
  const here = listed.findIndex((unit) => unit.unit === view.unit);
  const next = { ArrowDown: here + 1, ArrowUp: here - 1, PageDown: here + 10, PageUp: here - 10, Home: 0, End: Infinity }[event.key];
  if (next === undefined || !listed.length) return;
  event.preventDefault();
  change({ unit: listed[Math.max(0, Math.min(listed.length - 1, next))].unit }, "arrows");
}

const listRows = (names) => [names, ...listed.map((unit) => names.map((name) => unit[name]))];

// ---- The map. Only the studied layer has an MDS map; the others are spread out by area and retained.

let mapped = {};
function drawMap(layer, chosen, step) {
  const last = unitsAt(layer, lastStep), isMds = "map_x" in layer.units;
  const placeOf = (unit) => (isMds ? [last[unit.unit].map_x, last[unit.unit].map_y] : [unit.area, unit.retained]);
  const edges = isMds && step === lastStep ? rowsOf(layer.edges) : [];
  const lines = (some, color, width) => some.length ? [{
    type: "path", layer: "below", line: { color, width },
    path: some.map((edge) => `M${placeOf(last[edge.source])}L${placeOf(last[edge.target])}`).join(""),
  }] : [];
  const dots = (some, marker) => ({
    x: some.map((u) => placeOf(u)[0]), y: some.map((u) => placeOf(u)[1]), customdata: some.map((u) => u.unit),
    text: some.map((u) => `unit ${u.unit}, half-time ${halfTime(u)} ${u.role ?? ""}`), mode: "markers", hoverinfo: "text",
    marker: {
      size: some.map((u) => (u.role ? 12 : listed.length > 700 ? 5 : 7)),
      symbol: some.map((u) => ({ controller: "triangle-up", integrator: "square" })[u.role] ?? "circle"),
      opacity: 1, line: { width: 0.5, color: GREY }, ...marker,
    },
  });
  // The dots are slow to draw, so a new selection changes only the shapes.
  const key = [view.layer, step, listed.map((unit) => unit.unit).sort()].join();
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
  const own = edges.filter((edge) => [edge.source, edge.target].includes(view.unit));
  const titles = isMds ? ["MDS dimension 1", "MDS dimension 2"] : ["Area", "Retained"];
  chart("unit-map", `layer-${view.layer}-map`, mapped.traces, {
    xaxis: axis(titles[0], span(0)), yaxis: axis(titles[1], span(1)), showlegend: false, uirevision: `${view.layer} ${step}`,
    shapes: [...lines(edges, "rgba(140,148,157,0.3)", 0.7), ...lines(own, RED, 1.2), ...(xanchor == null ? [] : [ring])],
    dragmode: matchMedia("(any-pointer: coarse)").matches ? false : "zoom",
  }, {
    rows: () => [["unit", ...titles], ...listed.map((unit) => [unit.unit, ...placeOf(unit)])],
    onPoint: (point) => change({ unit: point.customdata }),
  });
  byId("map-key").textContent = [
    isMds && `Units with similar outgoing weights${atStep(lastStep)} lie close together.`,
    edges.length && "Lines are the layer's largest weights, which make the graph of the core; the selected unit's are orange.",
    listed.some((unit) => unit.role) && "Triangles are controllers, and squares integrators.",
    "Grey dots have no timescale, and units too slow to fit have the top colour.",
  ].filter(Boolean).join(" ");
}

// ---- The controls

grid.tHead.rows[0].append(...COLUMNS.map(([name, label]) => {
  const [first, second] = ["unit", "role", "tracks"].includes(name) ? [name, `-${name}`] : [`-${name}`, name];
  const heading = element("th", {}, button(label, () => change({ sort: view.sort === first ? second : first })));
  heading.dataset.name = name;
  return heading;
}));
grid.onkeydown = moveInList;
grid.tBodies[0].onclick = ({ target }) => target.closest("tr") && change({ unit: Number(target.closest("tr").dataset.unit) });
list.onscroll = () => Math.abs(firstRowFor(list.scrollTop) - firstRow) > 0 && drawRows(list.scrollTop);
list.after(download("CSV", () => saveCsv(`layer-${view.layer}-units`, listRows(Object.keys(listed[0] ?? {})))));
byId("layer-filter").onchange = ({ target }) => change({ layer: Number(target.value), unit: null });
byId("kind-filter").onchange = ({ target }) => change({ show: target.value });
byId("unit-filter").oninput = ({ target }) => change({ units: target.value }, "typing");
byId("unit-filter").onblur = grid.onblur = () => (lastGesture = null);
if (lastStep != null) {
  byId("step-control").oninput = ({ target }) => change({ step: data.steps[target.value] }, "dragging");
  byId("step-control").onchange = () => (lastGesture = null);
}

function restore() {
  view = readView();
  lastGesture = null;
  return draw();
}
addEventListener("hashchange", restore);
restore().then(() => reveal(address().place)); // the explorer has grown, and moved what is below it
