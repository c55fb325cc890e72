// A unit's effect on minimal pairs.
const hasEffects = data.tables.includes("unit_effects");

function drawEffects(at) {
  const { rows, course, from } = rowsAt(at, at.layer.unit_effects, at.layer.effects_over_training);
  const pairs = (row) => (row.condition === "all" ? row.task : `${row.task}, ${row.condition}`);
  const verdict = (row) => (row.confirmed ? "confirmed" : row.above_chance === false ? "model at chance"
    : row.confirmed === false ? "not confirmed" : `p = ${shown(row.p, 3)}`.replace("= 0.000", "< 0.001"));
  const absent = hasEffects ? "It was not among those that were silenced." : `This was not measured. analysis=function silences each ${data.studiedKind} in turn.`;
  fill("unit-effects", !rows.length ? [note(absent)] : [
    note(`Accuracy with this ${data.studiedKind} silenced, and its change from the intact model's. An effect is confirmed on pairs that did not choose it.`,
      course.length ? " The chart and the earlier steps have only those pairs, and p is uncorrected." : ""),
    ...onlyAtTheEnd(from === at.step ? lastStep : at.step, "Its effects were measured only"),
    ...listing(fileName({ ...at, step: from }, "effects"), ["pairs", "verdict", "accuracy", "change", "z"],
      rows.map((row) => [pairs(row), verdict(row), shown(row.accuracy), shown(row.change), shown(row.z, 1)])),
  ]);
  const names = [...new Set(rowsOf(at.layer.unit_effects, "unit", at.unit.unit).map(pairs))]
    .filter((name) => course.some((row) => pairs(row) === name)).slice(0, SHADES.length);
  overTraining("unit-effects-by-step", at, "Change in accuracy", names.map((name) => [name, course.filter((row) => pairs(row) === name), "change"]));
}

parts.push({
  shownFor: [data.studiedKind],
  boxes: [{ place: 60, title: "Its effect on minimal pairs", draw: drawEffects, content: [element("div", { id: "unit-effects" }), chartSpace("unit-effects-by-step")] }],
});
if (hasEffects) parts.push({
  kinds: [{ place: 40, name: "confirmed", label: `those that minimal pairs need${IN_THE_END}`, has: (unit) => unit.confirmed }],
  open(layer) {
    const confirmed = new Set(rowsOf(layer.unit_effects, "confirmed", true).map((row) => row.unit));
    layer.inTheEnd.confirmed = (unit) => confirmed.has(unit);
  },
});
