// A head's share of the gain from distant context.
const gainOf = ({ layer, unit }) => rowsOf(layer.head_gains, "unit", unit.unit)[0];

function whatItGives(at, row = gainOf(at)) {
  if (row?.share == null) return row && "The model gains too little from distant context for a head to have a share.";
  const share = `its share of the model's gain from that is ${percent(row.share)}`;
  return `${itInTheEnd(at.step)} is ${row.confirmed ? "needed" : "not shown to be needed"} for distant context: ${share}.`;
}

function drawGain(at) {
  const row = gainOf(at);
  if (!row) return fill("unit-gain", []);
  const verdict = row.share == null ? ""
    : `Its share of the gain is ${percent(row.share)} (95% interval ${percent(row.ci_low)} to ${percent(row.ci_high)}), on ${counted(row.passages, "passage")}. ` +
      (row.confirmed ? "That is confirmed on passages that did not choose it. " : row.leader ? "That is not confirmed. " : "It was only screened. ");
  fill("unit-gain", [
    note(verdict, "The gain is the rise in loss when the context is cut, and a head's share is the part of it that is lost while the head is held constant."),
    ...onlyAtTheEnd(at.step, "This was measured"),
    ...listing(fileName({ ...at, step: lastStep }, "gain"), ["measure", "nats"], [
      ["gain, intact", row.gain], ["gain, with this head held", row.held_gain], ["rise in loss from holding it", row.loss_increase],
    ].map(([name, value]) => [name, shown(value, 3)])),
  ]);
}

parts.push({
  says: { place: 12, sentence: whatItGives },
  columns: [{ place: 15, name: "share", label: `share of gain${IN_THE_END}`, cell: (unit) => percent(unit.share) }],
  boxes: [{ place: 25, title: "Its part in distant context", draw: drawGain, content: [element("div", { id: "unit-gain" })] }],
  open: (layer) => listColumns(layer, layer.head_gains, ["share"]),
});
