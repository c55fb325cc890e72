// What a unit tracks, and the passages in which it is highest and lowest.
function drawFeatures(at) {
  const { rows, course, from } = rowsAt(at, at.layer.unit_features, at.layer.features_over_training);
  // The second test is run only at the last step, so it has a column of its own.
  const beyond = (row) => (from !== lastStep ? "not tested" : row.selective ? `${row.beyond_word ? "yes" : "no"} (${shown(row.within_word)})` : "–");
  fill("unit-features", !rows.length ? [] : [
    note("The score is an AUC for a yes-or-no feature, and otherwise the size of the rank correlation ρ. It is selective if that " +
      "is clearly over the control, which is the higher of what shifted labels and an untrained model give. It goes beyond the word " +
      `if the score, in brackets, still beats a control once each word's mean is taken out${from === lastStep ? "" : "; that is tested only at the last step"}.`),
    ...onlyAtTheEnd(from === at.step ? lastStep : at.step, "Its features were measured only"),
    ...listing(fileName({ ...at, step: from }, "features"), ["feature", "selective", "score", "control", "beyond the word", "ρ"],
      rows.map((row) => [row.feature, row.selective ? "yes" : "no", shown(row.score), shown(row.control), beyond(row), shown(row.correlation)])),
  ]);
  const names = [...new Set(course.map((row) => row.feature))];
  overTraining("unit-features-by-step", at, "Score (dashed: its control)", names.flatMap((name, i) => {
    const scores = course.filter((row) => row.feature === name), color = SHADES[i % SHADES.length];
    return [[name, scores, "score", { line: { color } }], [`${name}, control`, scores, "control", { ...asControl(color), showlegend: false }]];
  }));
}

function drawWords(at) {
  const rows = rowsOf(at.layer.unit_passages, "unit", at.unit.unit);
  const passage = (row) => element("span", { className: "words" }, row.before ?? "", element("mark", {}, row.word ?? ""), row.after ?? "");
  fill("unit-words", !rows.length ? [] : [
    ...onlyAtTheEnd(at.step, "These were found"),
    ...listing(fileName({ ...at, step: lastStep }, "passages"), ["end", "state", "passage"], rows.map((row) => [row.end, shown(row.value), passage(row)])),
  ]);
}

function whatItTracks({ layer, unit, step }) {
  const [strongest] = rowsOf(layer.unit_features, "unit", unit.unit);
  return strongest && `${itInTheEnd(step)} ${strongest.said ?? "passes the control for none of the features that were tried"}.`;
}

const featureParts = [{
  says: { place: 30, sentence: whatItTracks },
  boxes: [
    { place: 30, title: "What it tracks", draw: drawFeatures, content: [element("div", { id: "unit-features" }), chartSpace("unit-features-by-step")] },
    { place: 40, title: "Where it is highest and lowest", draw: drawWords, content: [element("div", { id: "unit-words" })] },
  ],
}];
if (data.tables.includes("unit_features")) featureParts.push({
  columns: [{ place: 20, name: "tracks", label: `tracks${IN_THE_END}`, isAscending: true }],
  kinds: [{ place: 30, name: "selective", label: `those that track a feature${IN_THE_END}`, has: (unit) => unit.tracks }],
  open(layer) {
    const strongest = new Map(rowsOf(layer.unit_features, "tracked", true).reverse().map((row) => [row.unit, row.feature]));
    layer.inTheEnd.tracks = (unit) => strongest.get(unit);
  },
});
parts.push(...featureParts);
