// The explorer's view and its list. The address holds the view, and all else follows it.
const columnsOf = (of) => [{ name: "unit", label: of, digits: 0, isAscending: true }, ...gathered("columns", partsFor(of))]; // a phone has room for four
const filtersOf = (of) => [{ name: "", label: `all ${of}s`, has: () => true }, ...gathered("kinds", partsFor(of))];
const layersOf = (of) => Object.keys(data.layers[of]).map(Number);
const KINDS = Object.keys(data.layers);
function defaultsOf(of) {
  const first = columnsOf(of)[1], layer = data.studiedLayer in data.layers[of] ? data.studiedLayer : layersOf(of).at(-1);
  return { of, layer, unit: null, step: lastStep, show: "", units: "", sort: first ? `${first.isAscending ? "" : "-"}${first.name}` : "unit" };
}
const ROW_HEIGHT = 26, MOST_ROWS = 160; // only so many rows are on the page at once
const list = byId("unit-list"), grid = list.querySelector("table");
let view = defaultsOf(KINDS[0]), listed = [];

// ---- The view

// Whatever an address gets wrong falls back to its default.
function readView() {
  const asked = new URLSearchParams(address().view);
  const number = (key) => (/^\d+$/.test(asked.get(key)) ? Number(asked.get(key)) : null);
  const of = KINDS.includes(asked.get("of")) ? asked.get("of") : KINDS[0];
  const among = (key, value, allowed) => (allowed.includes(value) ? value : defaultsOf(of)[key]);
  return {
    of,
    layer: among("layer", number("layer"), layersOf(of)),
    unit: number("unit"),
    step: among("step", number("step"), data.steps),
    show: among("show", asked.get("show"), filtersOf(of).map((kind) => kind.name)),
    units: asked.get("units") ?? "",
    sort: among("sort", asked.get("sort"), columnsOf(of).flatMap(({ name }) => [name, `-${name}`])),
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
  const usual = { ...defaultsOf(view.of), of: KINDS[0], layer: null };
  const kept = Object.entries(view).filter(([key, value]) => value !== usual[key]);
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
  const pieces = text.normalize("NFKC").replace(/\s*(?:[-–—−]|\bto\b)\s*/g, "-").split(/[\s,;]+/).filter(Boolean);
  const ranges = pieces.map((piece) => piece.match(/^(\d+)(?:-(\d+))?$/)).map((ends) => ends && [+ends[1], +(ends[2] ?? ends[1])]);
  const wrong = ranges.findIndex((range) => !range || range[0] > range[1]);
  if (wrong >= 0) return { problem: `"${pieces[wrong]}" is not a ${view.of} or a range. Type, for example, 3, 17, 20-25.` };
  const beyond = ranges.find(([from]) => from >= width);
  return beyond ? { problem: `There is no ${view.of} ${beyond[0]}: this layer has ${view.of}s 0 to ${width - 1}.` } : { ranges };
}

const orderBy = ({ name, sortBy }) => (a, b) => {
  const [x, y] = [a, b].map((unit) => (sortBy ? sortBy(unit) : unit[name] === "" ? null : unit[name]));
  if (x == null || y == null) return (x == null) - (y == null); // missing values go last
  return (x < y ? -1 : x > y ? 1 : 0) * (view.sort.startsWith("-") ? -1 : 1);
};

// The selected unit is always in the list. A new filter that it fails selects the first match, but
// a step or a connection may lead outside the filter. False if a later view overtook this one.
async function draw(isRefiltered = false) {
  const asked = view;
  byId("explorer").ariaBusy = "true";
  const layer = await openLayer(view.of, view.layer);
  if (asked !== view) return false;
  layOut();
  const inOrder = orderBy(columnsOf(view.of).find((column) => column.name === view.sort.replace("-", "")));
  const step = layer.history || layer.hasSteps ? view.step : lastStep, units = unitsAt(layer, step);
  const { ranges, problem } = readRanges(view.units, units.length);
  const named = problem ? [] : units.filter((u) => !ranges.length || ranges.some(([from, to]) => from <= u.unit && u.unit <= to));
  const matches = named.filter(filtersOf(view.of).find((kind) => kind.name === view.show).has).sort(inOrder);
  let unit = units[view.unit];
  if (!unit || (isRefiltered && !matches.includes(unit))) unit = matches[0] ?? (named.length === 1 ? named[0] : null);
  view.unit = unit?.unit ?? null;
  const isExtra = unit && !matches.includes(unit);
  listed = isExtra ? [...matches, unit].sort(inOrder) : matches;

  byId("unit-count").textContent = problem ??
    `${matches.length.toLocaleString("en")} of ${counted(units.length, view.of)}${atStep(step)}${isExtra ? `, and ${view.of} ${unit.unit}, which is selected` : ""}`;
  byId("unit-filter").ariaInvalid = String(Boolean(problem));
  drawControls(layer, step);
  drawList();
  const at = { view, layer, unit, step };
  for (const part of partsFor(view.of)) part.drawMap?.(at);
  drawUnit(at);
  byId("explorer").ariaBusy = "false";
  return true;
}

function drawControls(layer, step) {
  byId("of-filter").value = view.of;
  byId("layer-filter").value = view.layer;
  byId("kind-filter").value = view.show;
  if (byId("unit-filter").value !== view.units) byId("unit-filter").value = view.units;
  if (step == null) return;
  const text = step.toLocaleString("en");
  Object.assign(byId("step-control"), { value: data.steps.indexOf(step), ariaValueText: text, disabled: !(layer.history || layer.hasSteps) });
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
  const columns = columnsOf(view.of), rows = listed.slice(firstRow, firstRow + MOST_ROWS).map((unit, i) => {
    const cells = columns.map(({ name, digits, cell }) => element("td", {}, cell ? cell(unit) : shown(unit[name], digits)));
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

// ---- The controls

const frames = new Map(gathered("boxes", parts).map((box) => [box,
  element("div", { className: box.isWide ? "part whole" : "part" }, ...(box.title ? [element("h4", {}, box.title)] : []), ...box.content)]));
byId("unit-parts").append(...frames.values());

// All that depends on the kind of unit alone.
let laidOut = null;
function layOut() {
  if (laidOut === view.of) return;
  laidOut = view.of;
  byId("explorer-about").textContent = partsFor(view.of).map((part) => part.about).filter(Boolean).join(" ");
  byId("layer-filter").replaceChildren(...layersOf(view.of).map((layer) => element("option", {}, layer)));
  byId("kind-filter").replaceChildren(...filtersOf(view.of).map(({ name, label = name }) => element("option", { value: name }, label)));
  for (const [box, frame] of frames) frame.style.display = gathered("boxes").includes(box) ? "" : "none";
  list.closest(".pair").classList.toggle("unmapped", !partsFor(view.of).some((part) => part.drawMap));
  grid.tHead.rows[0].replaceChildren(...columnsOf(view.of).map(({ name, label = name, isAscending }) => {
    const [first, second] = isAscending ? [name, `-${name}`] : [`-${name}`, name];
    const heading = element("th", {}, button(label, () => change({ sort: view.sort === first ? second : first })));
    heading.dataset.name = name;
    return heading;
  }));
}

byId("of-filter").onchange = ({ target: { value } }) =>
  change({ ...defaultsOf(value), step: view.step, ...(view.layer in data.layers[value] && { layer: view.layer }) });
grid.onkeydown = moveInList;
grid.tBodies[0].onclick = ({ target }) => target.closest("tr") && change({ unit: Number(target.closest("tr").dataset.unit) });
list.onscroll = () => Math.abs(firstRowFor(list.scrollTop) - firstRow) > 0 && drawRows(list.scrollTop);
list.after(download("CSV", () => saveCsv(`layer-${view.layer}-${view.of}s`, listRows(Object.keys(listed[0] ?? {})))));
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
