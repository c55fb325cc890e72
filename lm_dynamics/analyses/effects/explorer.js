// A unit's effect on minimal pairs.
const hasEffects = data.tables.includes("unit_effects");

const nameOfPairs = (row) => (row.condition === "all" ? row.task : `${row.task}, ${row.condition}`);

function whatPairsNeed({ layer, unit, step }) {
  const [first] = rowsOf(layer.unit_effects, "unit", unit.unit);
  if (!first) return null;
  return !first.confirmed ? `${itInTheEnd(step)} is not shown to be needed for any minimal pairs.`
    : `${itInTheEnd(step)} is needed for minimal pairs: silencing it takes accuracy on ${counted(first.pairs, "pair")} (${nameOfPairs(first)}) from ${percent(first.intact)} to ${percent(first.accuracy)}.`;
}

function drawEffects(at) {
  const { rows, course, from } = rowsAt(at, at.layer.unit_effects, at.layer.effects_over_training);
  const verdict = (row) => (row.confirmed ? "confirmed" : row.above_chance === false ? "model at chance"
    : row.confirmed === false ? "not confirmed" : `p = ${shown(row.p, 3)}`.replace("= 0.000", "< 0.001"));
  const absent = hasEffects ? "It was not among those that were silenced." : `This was not measured. analysis=function silences each ${data.studiedKind} in turn.`;
  fill("unit-effects", !rows.length ? [note(absent)] : [
    note(`Accuracy of the intact model, and with this ${data.studiedKind} silenced, on the same n pairs. They are a sample of one condition, with no pair twice, ` +
      "so the intact accuracy can differ from the findings', which is over all pairs. z compares the change with the others'. An effect is confirmed on the half of the pairs that did not choose it.",
      course.length ? " The chart and the earlier steps have only that half, and p is uncorrected." : ""),
    ...onlyAtTheEnd(from === at.step ? lastStep : at.step, "Its effects were measured only"),
    ...listing(fileName({ ...at, step: from }, "effects"), ["pairs", "verdict", "n", "intact", "silenced", "change", "z"],
      rows.map((row) => [nameOfPairs(row), verdict(row), shown(row.pairs, 0), shown(row.intact), shown(row.accuracy), shown(row.change), shown(row.z, 1)])),
  ]);
  const names = [...new Set(rowsOf(at.layer.unit_effects, "unit", at.unit.unit).map(nameOfPairs))]
    .filter((name) => course.some((row) => nameOfPairs(row) === name)).slice(0, SHADES.length);
  overTraining("unit-effects-by-step", at, "Change in accuracy", names.map((name) => [name, course.filter((row) => nameOfPairs(row) === name), "change"]));
}

parts.push({
  shownFor: [data.studiedKind],
  boxes: [{ place: 60, title: "Its effect on minimal pairs", draw: drawEffects, content: [element("div", { id: "unit-effects" }), chartSpace("unit-effects-by-step")] }],
});
if (hasEffects) parts.push({
  says: { place: 40, sentence: whatPairsNeed },
  kinds: [{ place: 40, name: "confirmed", label: `those that minimal pairs need${IN_THE_END}`, has: (unit) => unit.confirmed }],
  open(layer) {
    const confirmed = new Set(rowsOf(layer.unit_effects, "confirmed", true).map((row) => row.unit));
    layer.inTheEnd.confirmed = (unit) => confirmed.has(unit);
  },
});
