// The list at each earlier step, and a unit's course over training.
function drawHistory(at) {
  const rows = [...rowsOf(at.layer.history, "unit", at.unit.unit), { ...unitsAt(at.layer, lastStep)[at.unit.unit], step: lastStep }];
  byId("unit-history").closest(".part").hidden = rows.length < 2;
  if (rows.length < 2) return;
  at.layer.medians ??= data.steps.map((step) => ({ step, area: median(unitsAt(at.layer, step).map((unit) => unit.area)) }));
  overTraining("unit-history", at, "Area", [
    ["area", rows, "area"],
    ["the layer's median", at.layer.medians, "area", asControl(BLUE)],
    ["half-time (right)", rows, "half_time", { yaxis: "y2", line: { color: RED } }],
  ], {
    yaxis: axis("Area", { rangemode: "tozero" }),
    yaxis2: axis(`Half-time (${data.tokenName})`, { overlaying: "y", side: "right", rangemode: "tozero", tickmode: "auto" }),
  });
}

parts.push({
  open: (layer) => (layer.history = layer.over_training),
  boxes: [{
    place: 20, title: "Over training", draw: drawHistory,
    content: [
      note(`A ${data.studiedKind} that is too slow to fit has an area but no half-time. `, element("span", { className: "on-screen" }, "Click a point to go to that step.")),
      chartSpace("unit-history"),
    ],
  }],
});
