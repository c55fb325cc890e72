"use strict";
(() => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("explorer-data").textContent);
  const BLUE = "#0072B2", RED = "#D55E00", INK = "#222222", GREY = "#C4C4C4";
  const PLOT = { displayModeBar: false, responsive: true };
  const COLUMNS = [
    ["unit", "unit", 0], ["half_time", "half-time", 2], ["area", "area", 3],
    ["retained", "retained", 2], ["r_squared", "R²", 2], ["strong_projections", "strong", 0],
    ["core_number", "core", 0], ["role", "role"],
  ].filter(([name]) => data.z != null || !["strong_projections", "core_number", "role"].includes(name));

  // ---- Data

  function records(columns = {}) {
    const names = Object.keys(columns);
    if (!names.length) return [];
    return columns[names[0]].map((_, i) => Object.fromEntries(names.map((n) => [n, columns[n][i]])));
  }

  // One unit's row of an array that was packed a byte a value.
  function unpack(packed, row) {
    packed.decoded ??= atob(packed.bytes);
    const bytes = packed.decoded.slice(row * packed.length, (row + 1) * packed.length);
    return Array.from(bytes, (byte) => packed.low[row] + packed.step[row] * byte.charCodeAt(0));
  }

  const units = records(data.units);
  const view = { layer: data.studiedLayer, sortBy: "area", descending: true, chosen: null };
  const layerUnits = () => units.filter((unit) => unit.layer === view.layer);
  const unitNumbered = (number) => layerUnits().find((unit) => unit.unit === number);
  const shown = (value, digits) =>
    value == null ? "–" : typeof value === "number" ? value.toFixed(digits) : value;

  function filtered() {
    const kind = byId("kind-filter").value;
    const numbers = (byId("unit-filter").value.match(/\d+/g) ?? []).map(Number);
    return layerUnits().filter((unit) =>
      (!kind || [unit.role, unit.speed, unit.excluded && "excluded"].includes(kind)) &&
      (!numbers.length || numbers.includes(unit.unit)));
  }

  function inOrder(a, b) {
    const x = a[view.sortBy], y = b[view.sortBy];
    if (x == null || y == null) return (x == null) - (y == null); // missing values go last
    return (x < y ? -1 : x > y ? 1 : 0) * (view.descending ? -1 : 1);
  }

  // Strings become text nodes, never markup: tokens are users' text.
  function element(tag, ...children) {
    const made = document.createElement(tag);
    made.append(...children);
    return made;
  }

  function button(label, action) {
    return Object.assign(element("button", label), { type: "button", onclick: action });
  }

  const layout = (x, y, more) => ({
    font: { family: "system-ui, sans-serif", size: 12, color: INK },
    margin: { l: 52, r: 8, t: 28, b: 42 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { title: { text: x }, zeroline: false, showgrid: false, showline: true },
    yaxis: { title: { text: y }, zeroline: false, showgrid: false, showline: true },
    hovermode: "closest",
    ...more,
  });

  // ---- The list and the map

  function drawList() {
    const headings = COLUMNS.map(([name, label]) => {
      const heading = element("th", button(label, () => {
        view.descending = view.sortBy === name ? !view.descending : name !== "unit";
        view.sortBy = name;
        drawList();
      }));
      if (view.sortBy === name) heading.ariaSort = view.descending ? "descending" : "ascending";
      return heading;
    });
    const rows = filtered().sort(inOrder).map((unit) => {
      const cells = COLUMNS.slice(1).map(([name, , digits]) => element("td", shown(unit[name], digits)));
      // The button is for the keyboard: its click reaches the row.
      const row = element("tr", element("td", button(String(unit.unit), null)), ...cells);
      row.dataset.unit = unit.unit;
      row.onclick = () => choose(unit);
      return row;
    });
    byId("unit-list").querySelector("thead tr").replaceChildren(...headings);
    byId("unit-list").querySelector("tbody").replaceChildren(...rows);
    byId("unit-count").textContent = `${rows.length} of ${layerUnits().length} units`;
    markChosen();
  }

  function markChosen() {
    for (const row of byId("unit-list").querySelectorAll("tbody tr")) {
      row.ariaCurrent = String(Number(row.dataset.unit) === view.chosen.unit);
    }
  }

  function edgeTrace(edges, color, width) {
    const places = new Map(layerUnits().map((unit) => [unit.unit, unit]));
    const along = (axis) => edges.flatMap((e) => [places.get(e.source)[axis], places.get(e.target)[axis], null]);
    return { x: along("map_x"), y: along("map_y"), mode: "lines", line: { color, width }, hoverinfo: "skip" };
  }

  // Only the studied layer has an MDS map; the others are spread out by their fit-free numbers.
  function drawMap() {
    const mapped = view.chosen.map_x != null;
    const [x, y] = mapped ? ["map_x", "map_y"] : ["area", "retained"];
    const dots = (some, marker) => ({
      x: some.map((u) => u[x]), y: some.map((u) => u[y]), customdata: some.map((u) => u.unit),
      text: some.map((u) => `unit ${u.unit}, half-time ${shown(u.half_time, 1)} ${u.role ?? ""}`),
      mode: "markers", hoverinfo: "text",
      marker: {
        size: some.map((u) => (u.role ? 12 : 7)),
        symbol: some.map((u) => ({ controller: "triangle-up", integrator: "square" })[u.role] ?? "circle"),
        opacity: 1,
        line: { width: 0 },
        ...marker,
      },
    });
    const fitted = filtered().filter((u) => u.half_time != null);
    const edges = mapped ? records(data.edges) : [];
    const own = edges.filter((e) => [e.source, e.target].includes(view.chosen.unit));
    const traces = [
      edgeTrace(edges, "#E4E4E4", 0.7),
      edgeTrace(own, RED, 1.2),
      dots(filtered().filter((u) => u.half_time == null), { color: GREY }),
      dots(fitted, {
        color: fitted.map((u) => u.half_time), colorscale: "Viridis", cmin: 0,
        cmax: Math.max(1, ...layerUnits().map((u) => u.half_time ?? 0)),
        colorbar: { title: { text: `Half-time (${data.tokenName})`, side: "right" }, thickness: 10, outlinewidth: 0 },
      }),
      dots([view.chosen], { symbol: "circle-open", size: 20, color: RED, line: { width: 2 } }),
    ];
    const [xTitle, yTitle] = mapped ? ["MDS dimension 1", "MDS dimension 2"] : ["Area", "Retained"];
    const look = layout(xTitle, yTitle, { showlegend: false, uirevision: `layer ${view.layer}` });
    return Plotly.react("unit-map", traces, look, PLOT);
  }

  // ---- One unit

  function drawFacts(unit) {
    byId("unit-title").textContent = `Layer ${unit.layer}, unit ${unit.unit}${unit.role ? `: ${unit.role}` : ""}`;
    const interval = unit.ci_low == null ? "" : ` (95% interval ${shown(unit.ci_low, 2)} to ${shown(unit.ci_high, 2)})`;
    byId("unit-facts").textContent = [
      unit.excluded
        ? `No timescale: ${unit.excluded}`
        : `Timescale ${unit.timescale}, half-time ${shown(unit.half_time, 2)} ${data.tokenName}${interval}`,
      ...(unit.slower_than_window ? ["slower than the window"] : []),
      `area ${shown(unit.area, 3)}`,
      `retained ${shown(unit.retained, 2)}`,
      ...(unit.gate_timescale == null ? [] : [`gate timescale ${shown(unit.gate_timescale, 1)}`]),
    ].join(" · ");
  }

  function drawCurve(unit) {
    const layer = data.layers[unit.layer], x = data.positions;
    const y = unpack(layer.difference, unit.unit), error = unpack(layer.error, unit.unit);
    const bound = (side) => ({
      x, y: y.map((value, i) => value + side * 1.96 * error[i]),
      mode: "lines", line: { width: 0 }, hoverinfo: "skip", showlegend: false,
    });
    const traces = [
      bound(-1),
      { ...bound(1), fill: "tonexty", fillcolor: "rgba(0,114,178,0.18)" },
      { x, y, name: "measured (95% band)", mode: "markers", marker: { color: BLUE, size: 5 }, hovertemplate: "%{x}: %{y:.2f}<extra></extra>" },
    ];
    const upright = (x0, x1, more) => ({ type: "rect", x0, x1, yref: "paper", y0: 0, y1: 1, ...more });
    const shapes = [upright(0, 0, { type: "line", line: { color: GREY, width: 1, dash: "dot" } })];
    if (!unit.excluded) {
      const fine = Array.from({ length: 201 }, (_, i) => x[0] + (i * (x.at(-1) - x[0])) / 200);
      const fit = fine.map((p) => unit.fit_L / (1 + Math.exp(-unit.fit_k * (p - unit.fit_x0))) + unit.fit_d);
      traces.push({ x: fine, y: fit, name: "fit", mode: "lines", line: { color: INK, width: 1.5 }, hoverinfo: "skip" });
      shapes.push(upright(unit.half_time, unit.half_time, { type: "line", line: { color: RED, width: 1.5 }, name: "half-time", showlegend: true }));
    }
    if (unit.ci_low != null) {
      shapes.push(upright(unit.ci_low, unit.ci_high, { fillcolor: RED, opacity: 0.18, line: { width: 0 } }));
    }
    const look = layout(`Position (${data.tokenName} from the onset)`, "Difference (z-scores)", { shapes });
    look.yaxis.rangemode = "tozero";
    Plotly.react("unit-curve", traces, look, PLOT);
  }

  function drawConnections(unit) {
    if (!data.isRecurrent) return;
    const { gates, columns } = data.layers[unit.layer].connections;
    if (!columns) return byId("unit-connections").replaceChildren("Connections were not measured.");
    const rows = records(columns).filter((c) => c.unit === unit.unit).map((c) => {
      const other = unitNumbered(c.other);
      const link = button(`unit ${c.other}`, () => choose(other));
      const cells = [[c.outgoing ? "to " : "from ", link], [gates[c.gate]], [shown(c.z, 1)], [shown(other.half_time, 1)], [other.role ?? ""]];
      return element("tr", ...cells.map((cell) => element("td", ...cell)));
    });
    const headings = ["largest weights", "gate", "z", "half-time", "role"];
    const head = element("tr", ...headings.map((heading) => element("th", heading)));
    const table = element("table", element("thead", head), element("tbody", ...rows));
    const key = Object.assign(element("small", `A projection is strong beyond |z| = ${data.z}.`), { className: "quiet" });
    byId("unit-connections").replaceChildren(table, key);
  }

  function drawPassage(unit) {
    const packed = data.layers[unit.layer].states;
    if (!packed || !data.tokens.length) return;
    const states = unpack(packed, unit.unit), reach = Math.max(1, ...states.map(Math.abs));
    byId("unit-passage").replaceChildren(...data.tokens.flatMap((token, i) => {
      const span = Object.assign(element("span", token), { title: `z = ${states[i].toFixed(1)}` });
      span.style.background = `rgba(${states[i] > 0 ? "230,130,0" : "60,150,220"},${(0.85 * Math.abs(states[i])) / reach})`;
      return [span, data.tokenGap];
    }));
    byId("passage-key").textContent =
      `Its ${data.site} after each token: orange above its mean, blue below, ` +
      `deepest at ${reach.toFixed(1)} standard deviations.`;
  }

  function choose(unit) {
    view.chosen = unit;
    markChosen();
    for (const draw of [drawFacts, drawCurve, drawConnections, drawPassage]) draw(unit);
    return drawMap();
  }

  function openLayer() {
    view.layer = Number(byId("layer-filter").value);
    const drawn = choose(layerUnits().sort(inOrder)[0]);
    drawList();
    return drawn;
  }

  byId("layer-filter").append(...Object.keys(data.layers).map((layer) => new Option(layer)));
  byId("layer-filter").value = view.layer;
  byId("layer-filter").onchange = openLayer;
  byId("kind-filter").onchange = byId("unit-filter").oninput = () => { drawList(); drawMap(); };
  openLayer().then((map) => map.on("plotly_click", ({ points }) => choose(unitNumbered(points[0].customdata))));
})();
