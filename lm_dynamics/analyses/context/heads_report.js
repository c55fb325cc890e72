// A head's share of the gain from distant context.
const asShare = (share) => (share == null ? "–" : `${shown(100 * share, 0)}%`);

function drawGain(at) {
  const [row] = rowsOf(at.layer.head_gains, "unit", at.unit.unit);
  if (!row) return fill("unit-gain", []);
  const verdict = row.share == null ? "The model gains too little from distant context for a head to have a share."
    : `Its share of the gain is ${asShare(row.share)} (95% interval ${asShare(row.ci_low)} to ${asShare(row.ci_high)}), on ${counted(row.passages, "passage")}. ` +
      (row.confirmed ? "That is confirmed." : row.leader ? "That is not confirmed." : "It was only screened.");
  fill("unit-gain", [
    note(verdict, " The gain is the rise in loss when the context is cut."),
    ...onlyAtTheEnd(at.step, "This was measured"),
    ...listing(fileName({ ...at, step: lastStep }, "gain"), ["measure", "nats"], [
      ["gain, intact", row.gain], ["gain, with this head held", row.held_gain], ["rise in loss from holding it", row.loss_increase],
    ].map(([name, value]) => [name, shown(value, 3)])),
  ]);
}

parts.push({
  columns: [{ place: 15, name: "share", label: `share of gain${IN_THE_END}`, cell: (unit) => asShare(unit.share) }],
  boxes: [{ place: 25, title: "Its part in distant context", draw: drawGain, content: [element("div", { id: "unit-gain" })] }],
  open: (layer) => listColumns(layer, layer.head_gains, ["share"]),
});
