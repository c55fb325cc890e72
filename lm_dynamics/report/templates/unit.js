// One unit's page, and what the analyses' scripts build it from. Each script adds to `parts`
// objects with any of these members. Those that have a `place` are ordered by it.
//   about     a sentence above the list: a string, or a list of strings and elements
//   columns   of the list: { place, name, label, digits, cell(unit), sortBy(unit), isAscending }
//   kinds     of unit that the list can show: { place, name, label, has(unit) }
//   boxes     of a unit's page: { place, title, content, draw(at), isWide }
//   says      what a unit does, in the paragraph that opens its page: { place, sentence(at) }
//   facts     of a unit, under that: [what was measured, what its term means]. `epithet` is for the title
//   open      is given a layer's data once. It may set `history`, the list's rows at earlier steps,
//             and add columns to it with `listColumns`, or as functions of a unit in `inTheEnd`
//   drawMap   fills the space beside the list
// `at` holds the view, the layer's data, the unit's row, the step that is shown, and the layer's `listed` rows.
const parts = [];
// A script's parts are shown for the kinds of unit (`unit`, `head`, `direction`) that its tables
// hold, unless they list those themselves as `shownFor`. The view's `of` is the kind that is shown.
const showPartsFor = (kinds) => parts.forEach((part) => (part.shownFor ??= kinds));
const partsFor = (kind) => parts.filter((part) => part.shownFor.includes(kind));
const gathered = (member, some = partsFor(view.of)) => some.flatMap((part) => part[member] ?? []).sort((a, b) => a.place - b.place);
const epithet = (unit) => partsFor(view.of).map((part) => part.epithet?.(unit)).filter(Boolean).join(", ");

const IN_THE_END = lastStep == null ? "" : " in the end";
const fileName = ({ view, unit, step }, part) =>
  `layer-${view.layer}-${view.of}-${unit.unit}${step == null ? "" : `-step-${step}`}-${part}`;
// Opens a sentence on what was measured only at the last step.
const itInTheEnd = (step) => (step === lastStep ? "It" : "In the end it");
const onlyAtTheEnd = (step, what) => (step === lastStep ? [] : [note(`${what}${atStep(lastStep)}, the last.`)]);

function fill(id, children) {
  byId(id).replaceChildren(...children);
  byId(id).closest(".part").hidden = !children.length;
}

// `lines` are [name, rows, column, style]. A click on a point goes to that step.
function overTraining(id, at, label, lines, more = {}) {
  if (new Set(lines.flatMap(([, rows]) => rows.map((row) => row.step))).size < 2) return hideChart(id);
  const x = data.steps.map(String), here = data.steps.indexOf(at.step);
  const values = (rows, column) => data.steps.map((step) => rows.find((row) => row.step === step)?.[column] ?? null);
  const traces = lines.map(([name, rows, column, style], i) => ({
    x, y: values(rows, column), name: asText(name), mode: "lines+markers", line: { color: SHADES[i % SHADES.length] },
    hovertemplate: "step %{x}: %{y:.2f}<extra></extra>", ...style,
  }));
  chart(id, `layer-${at.view.layer}-${id.replace("unit", `${at.view.of}-${at.unit.unit}`)}`, traces, {
    xaxis: axis("Training step (not to scale)", { type: "category", nticks: 8 }), yaxis: axis(label), showlegend: true,
    shapes: [upright(here - 0.4, here + 0.4, { fillcolor: GREY, opacity: 0.2, line: { width: 0 } })], ...more,
  }, {
    rows: () => [["step", ...lines.map(([name]) => name)], ...x.map((step, i) => [step, ...traces.map((trace) => trace.y[i])])],
    onPoint: (point) => change({ step: Number(point.x) }),
  });
}

const asControl = (color) => ({ mode: "lines", line: { color, width: 1, dash: "dash" } });

// A table's rows for this unit: those of the step shown if it has any, and otherwise the last step's.
function rowsAt({ unit, step }, table, tableByStep) {
  const course = rowsOf(tableByStep, "unit", unit.unit);
  const then = step === lastStep ? [] : course.filter((row) => row.step === step);
  return then.length ? { rows: then, course, from: step } : { rows: rowsOf(table, "unit", unit.unit), course, from: lastStep };
}

// A table that has no script of its own is folded away, and its cells are text.
for (const [file, [kind, about]] of Object.entries(data.otherTables)) {
  const body = element("div", {}), fold = element("details", {}, element("summary", {}, element("h4", {}, file)), note(about), body);
  const draw = (at) => {
    const rows = rowsOf(at.layer[file], "unit", at.unit.unit).map(({ layer, unit, ...cells }) => cells);
    fold.parentNode.hidden = !rows.length;
    if (!rows.length) return;
    const name = fileName({ ...at, step: null }, file.replace(/\.\w+$/, ""));
    body.replaceChildren(
      ...("step" in rows[0] ? [] : onlyAtTheEnd(at.step, "This was measured")),
      ...listing(name, Object.keys(rows[0]), rows.map(Object.values)));
  };
  parts.push({ shownFor: [kind], boxes: [{ place: 100, draw, isWide: true, content: [fold] }] });
}

function drawUnit(at) {
  const { view, unit, step } = at;
  byId("unit").hidden = !unit;
  if (!unit) return;
  byId("unit-title").textContent = [`Layer ${view.layer}, ${view.of} ${unit.unit}${atStep(step)}`, epithet(unit)].filter(Boolean).join(": ");
  byId("unit-summary").textContent = gathered("says").map(({ sentence }) => sentence(at)).filter(Boolean).join(" ");
  byId("unit-facts").replaceChildren(...partsFor(view.of).flatMap((part) => part.facts?.(at)).filter(Boolean)
    .map(([fact, meaning]) => element("div", {}, element("dt", {}, fact), element("dd", { className: "quiet" }, meaning))));
  for (const box of gathered("boxes")) box.draw(at);
}
