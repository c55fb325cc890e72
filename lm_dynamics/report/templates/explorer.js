// The explorer's view and its list. The address holds the view, and all else follows it.
const numberColumn = (of) => ({
  name: "unit", label: of, isAscending: true, cell: (u) => (view.layers ? `${u.layer}: ${u.unit}` : u.unit), sortBy: (u) => 1e6 * u.layer + u.unit,
});
const columnsOf = (of) => [numberColumn(of), ...gathered("columns", partsFor(of))]; // a phone has room for four
const filtersOf = (of) => [{ name: "", label: `all ${of}s`, has: () => true }, ...gathered("kinds", partsFor(of))];
const layersOf = (of) => Object.keys(data.layers[of]).map(Number);
const KINDS = Object.keys(data.layers);
function defaultsOf(of) {
  const first = columnsOf(of)[1], layer = data.studiedLayer in data.layers[of] ? data.studiedLayer : layersOf(of).at(-1);
  return { of, layers: "", layer, unit: null, step: lastStep, show: "", units: "", sort: first ? `${first.isAscending ? "" : "-"}${first.name}` : "unit" };
}
const ROW_HEIGHT = 26, MOST_ROWS = 160; // only so many rows are on the page at once
const list = byId("unit-list"), grid = list.querySelector("table");
let view = defaultsOf(KINDS[0]), listed = [], chosen = null;

// ---- The view. `layer` is that of the selected unit, and `layers=all` lists the others too.

const inBrief = (numbers) => (numbers.length > 2 && numbers.at(-1) - numbers[0] === numbers.length - 1
  ? `${numbers[0]} to ${numbers.at(-1)}` : numbers.join(", "));

// What an address gets wrong is put in `faults`. If that leaves it unsure which unit is meant, or
// at which step, the view `isLost` and shows no unit's page.
function readView(hash) {
  const asked = new URLSearchParams(address(hash).view), faults = [], lost = [];
  const among = (key, allowed, usual, cure) => {
    const text = asked.get(key)?.trim(), found = allowed.find((each) => String(each) === text?.replaceAll(",", ""));
    if (text && found === undefined) {
      faults.push(`The link asks for ${key}=${text}, which this page does not have.${cure ? ` ${cure}` : ""}`);
      if (cure) lost.push(key);
    }
    return found ?? usual;
  };
  if (asked.get("layer") === "all") {
    asked.set("layers", "all");
    asked.delete("layer");
  }
  const of = among("of", KINDS, KINDS[0], `It has ${KINDS.map((kind) => `${kind}s`).join(" and ")}.`), usual = defaultsOf(of);
  const layer = among("layer", layersOf(of), usual.layer, `It has ${of}s in ${layersOf(of).length > 1 ? "layers" : "layer"} ${inBrief(layersOf(of))}.`);
  const numbers = [...Array(data.widths[of][layer]).keys()];
  const unit = lost.length ? null : among("unit", numbers, null, `Layer ${layer} has ${of}s ${inBrief(numbers)}.`);
  const view = {
    of, layers: among("layers", ["all"], ""), layer, unit,
    step: among("step", data.steps, lastStep, lastStep == null ? "It shows one snapshot." : `Its steps are ${inBrief(data.steps)}.`),
    show: among("show", filtersOf(of).map((kind) => kind.name), ""),
    units: asked.get("units") ?? "",
    sort: among("sort", columnsOf(of).flatMap(({ name }) => [name, `-${name}`]), usual.sort),
  };
  return { view, faults, isLost: lost.length > 0 };
}

// A run of one `gesture`, such as typing or dragging, is one step for the Back button.
let lastGesture = null;
async function change(changes, gesture = null) {
  const isNew = !gesture || gesture !== lastGesture;
  view = { ...view, ...changes };
  lastGesture = gesture;
  lastPlace = "explorer";
  if (!(await draw({ changed: Object.keys(changes) }))) return;
  const usual = { ...defaultsOf(view.of), of: KINDS[0], layer: null };
  const kept = Object.entries(view).filter(([key, value]) => value !== usual[key]);
  remember(`#explorer&${new URLSearchParams(kept)}`, isNew);
}

// The button that was pressed is about to be replaced, so the focus moves to the title.
async function follow(unit) {
  await change({ unit });
  byId("unit-title").focus();
}

// On a phone, the list and the map fill the screen above the unit's page.
function landOnUnit() {
  if (chosen && byId("unit-title").getBoundingClientRect().top > 0.7 * innerHeight) byId("unit-title").scrollIntoView();
}

// "3, 17, 20-25" as [from, to] pairs, or what is wrong with it.
function readRanges(text, width) {
  const pieces = text.normalize("NFKC").replace(/\s*(?:[-–—−]|\bto\b)\s*/g, "-").split(/[\s,;]+/).filter(Boolean);
  const ranges = pieces.map((piece) => piece.match(/^(\d+)(?:-(\d+))?$/)).map((ends) => ends && [+ends[1], +(ends[2] ?? ends[1])]);
  const wrong = ranges.findIndex((range) => !range || range[0] > range[1]);
  if (wrong >= 0) return { problem: `"${pieces[wrong]}" is not a ${view.of} or a range. Type, for example, 3, 17, 20-25.` };
  const beyond = ranges.find(([from]) => from >= width);
  return beyond ? { problem: `There is no ${view.of} ${beyond[0]}: the numbers run from 0 to ${width - 1}.` } : { ranges };
}

const orderBy = ({ name, sortBy }) => (a, b) => {
  const [x, y] = [a, b].map((unit) => (sortBy ? sortBy(unit) : unit[name] === "" ? null : unit[name]));
  if (x == null || y == null) return (x == null) - (y == null); // missing values go last
  return (x < y ? -1 : x > y ? 1 : 0) * (view.sort.startsWith("-") ? -1 : 1);
};

// The selected unit is always in the list. A new filter that it fails selects the first match, but
// a step or a connection may lead outside the filter. False if a later view overtook this one.
async function draw({ changed = [], faults = [], isLost = false }) {
  const asked = view, numbers = view.layers ? layersOf(view.of) : [view.layer];
  byId("explorer").ariaBusy = "true";
  const layers = await Promise.all(numbers.map((number) => openLayer(view.of, number)));
  if (asked !== view) return false;
  layOut();
  const step = layers.some(hasSteps) ? view.step : lastStep, having = layers.filter((layer) => step === lastStep || hasSteps(layer));
  const units = having.flatMap((layer) => unitsAt(layer, step));
  const inOrder = orderBy(columnsOf(view.of).find((column) => column.name === view.sort.replace("-", "")));
  const { ranges, problem } = readRanges(view.units, Math.max(...numbers.map((number) => data.widths[view.of][number])));
  const named = problem ? [] : units.filter((u) => !ranges.length || ranges.some(([from, to]) => from <= u.unit && u.unit <= to));
  const matches = named.filter(filtersOf(view.of).find((kind) => kind.name === view.show).has).sort(inOrder);
  const isRefiltered = changed.includes("show") || changed.includes("units");
  chosen = units.find((u) => u.layer === view.layer && u.unit === view.unit);
  const isUnfollowed = step !== view.step || (view.unit != null && !chosen);
  if (isLost) chosen = null;
  else if (view.unit == null || (isRefiltered && !matches.includes(chosen))) chosen = matches[0] ?? (named.length === 1 ? named[0] : null);
  if (isUnfollowed) {
    const instead = step === view.step ? "" : `, so they are shown${atStep(step)}`;
    faults = [...faults, `The page does not follow the ${view.of}s of ${view.layers && instead ? "any layer" : `layer ${view.layer}`} over training${instead}.`];
  }
  if (chosen) Object.assign(view, { layer: chosen.layer, unit: chosen.unit });
  const isExtra = chosen && !matches.includes(chosen);
  listed = isExtra ? [...matches, chosen].sort(inOrder) : matches;

  const where = !view.layers ? "" : having.length < layers.length ? ` in layers ${inBrief(having.map((layer) => layer.number))}` : " in all layers";
  byId("unit-count").textContent = problem ??
    `${matches.length.toLocaleString("en")} of ${counted(units.length, view.of)}${where}${atStep(step)}${isExtra ? `, and ${view.of} ${chosen.unit}, which is selected` : ""}`;
  byId("unit-filter").ariaInvalid = String(Boolean(problem));
  byId("explorer-faults").textContent = faults.join(" ");
  drawControls(layers, step);
  drawList(changed.includes("sort"));
  const layer = having.find(({ number }) => number === view.layer) ?? having[0];
  const at = { view, layer, unit: chosen, step, listed: listed.filter((unit) => unit.layer === layer.number) };
  for (const part of partsFor(view.of)) part.drawMap?.(at);
  drawUnit(at);
  byId("explorer").ariaBusy = "false";
  return true;
}

const hasSteps = (layer) => Boolean(layer.history || layer.hasSteps);

function drawControls(layers, step) {
  byId("of-filter").value = view.of;
  byId("layer-filter").value = view.layers || view.layer;
  byId("kind-filter").value = view.show;
  if (byId("unit-filter").value !== view.units) byId("unit-filter").value = view.units;
  if (step == null) return;
  const text = step.toLocaleString("en");
  Object.assign(byId("step-control"), { value: data.steps.indexOf(step), ariaValueText: text, disabled: !layers.some(hasSteps) });
  byId("step-shown").textContent = text;
}

// ---- The list

// It scrolls to the top of a new order, and otherwise just far enough to show the selected unit.
function drawList(isResorted) {
  for (const heading of grid.tHead.rows[0].cells) {
    heading.ariaSort = { [heading.dataset.name]: "ascending", [`-${heading.dataset.name}`]: "descending" }[view.sort] ?? null;
  }
  grid.tHead.querySelector("button").textContent = view.layers ? `layer: ${view.of}` : view.of;
  grid.ariaRowCount = listed.length + 1;
  const top = isResorted ? 0 : ROW_HEIGHT * listed.indexOf(chosen), room = list.clientHeight - grid.tHead.offsetHeight;
  const scroll = Math.max(0, Math.min(Math.max(list.scrollTop, top + ROW_HEIGHT - room), top));
  drawRows(scroll);
  list.scrollTop = scroll;
}

const rowId = (unit) => `row-${unit?.layer}-${unit?.unit}`;
let firstRow = 0;
const firstRowFor = (scroll) => Math.max(0, Math.min(listed.length - MOST_ROWS, Math.round(scroll / ROW_HEIGHT) - MOST_ROWS / 2));

function drawRows(scroll) {
  firstRow = firstRowFor(scroll);
  const columns = columnsOf(view.of), rows = listed.slice(firstRow, firstRow + MOST_ROWS).map((unit, i) => {
    const cells = columns.map(({ name, digits, cell }) => element("td", {}, cell ? cell(unit) : shown(unit[name], digits)));
    const row = element("tr", { id: rowId(unit), ariaRowIndex: firstRow + i + 2, ariaSelected: String(unit === chosen) }, ...cells);
    Object.assign(row.dataset, { layer: unit.layer, unit: unit.unit });
    return row;
  });
  grid.tBodies[0].replaceChildren(...rows);
  grid.style.setProperty("--above", `${ROW_HEIGHT * firstRow}px`);
  grid.style.setProperty("--below", `${ROW_HEIGHT * (listed.length - firstRow - rows.length)}px`);
  grid.setAttribute("aria-activedescendant", rowId(chosen));
}

function moveInList(event) {
  const here = listed.indexOf(chosen);
  const next = { ArrowDown: here + 1, ArrowUp: here - 1, PageDown: here + 10, PageUp: here - 10, Home: 0, End: Infinity }[event.key];
  if (next === undefined || !listed.length) return;
  event.preventDefault();
  const { layer, unit } = listed[Math.max(0, Math.min(listed.length - 1, next))];
  change({ layer, unit }, "arrows");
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
  byId("explorer-about").replaceChildren(...partsFor(view.of).flatMap((part) => (part.about ? [part.about, " "].flat() : [])));
  byId("layer-filter").replaceChildren(...[...layersOf(view.of), ...(layersOf(view.of).length > 1 ? ["all"] : [])].map((layer) => element("option", {}, layer)));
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
  change({ ...defaultsOf(value), step: view.step, layers: layersOf(value).length > 1 ? view.layers : "", ...(view.layer in data.layers[value] && { layer: view.layer }) });
grid.onkeydown = moveInList;
grid.tBodies[0].onclick = async ({ target }) => {
  const row = target.closest("tr")?.dataset;
  if (row) await change({ layer: Number(row.layer), unit: Number(row.unit) });
  if (row && matchMedia("(max-width: 640px)").matches) landOnUnit();
};
list.onscroll = () => Math.abs(firstRowFor(list.scrollTop) - firstRow) > 0 && drawRows(list.scrollTop);
list.after(download("CSV", () => saveCsv(`layer-${view.layers || view.layer}-${view.of}s`, listRows(Object.keys(listed[0] ?? {})))));
byId("layer-filter").onchange = ({ target: { value } }) => change({ unit: null, ...(value === "all" ? { layers: value } : { layers: "", layer: Number(value) }) });
byId("kind-filter").onchange = ({ target }) => change({ show: target.value });
byId("unit-filter").oninput = ({ target }) => change({ units: target.value }, "typing");
byId("unit-filter").onblur = grid.onblur = () => (lastGesture = null);
if (lastStep != null) {
  byId("step-control").oninput = ({ target }) => change({ step: data.steps[target.value] }, "dragging");
  byId("step-control").onchange = () => (lastGesture = null);
}

// At first the explorer grows, and moves the place that the address names if that is below it.
async function restore(hash, isFirst = false) {
  const read = readView(hash), { place } = address(hash), isOfUnit = read.view.unit != null;
  [view, lastGesture] = [read.view, null];
  if (!(await draw(read))) return;
  if (isFirst || read.faults.length) reveal(place);
  if (place === "explorer" && isOfUnit && !read.faults.length) landOnUnit();
}
addEventListener("hashchange", () => restore(location.hash));
restore(location.hash, true);
