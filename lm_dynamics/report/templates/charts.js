// The explorer's data and its building blocks: tables and charts, each with its downloads.
const data = JSON.parse(byId("explorer-data").textContent);
const BLUE = "#1F83C4", RED = "#D55E00", GREY = "#8C949D";
const SHADES = [BLUE, RED, "#009E73", "#CC79A7", "#E69F00", "#56B4E9"];
const lastStep = data.steps.at(-1);

// ---- Data

const bytesOf = (base64) => {
  const text = atob(base64), bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  return bytes;
};

// A layer is unpacked when it is first shown, so the page opens as quickly with 30 as with 2.
const opened = new Map();
function openLayer(kind, number) {
  const key = `${kind} ${number}`;
  if (!opened.has(key)) {
    const stream = new Blob([bytesOf(data.layers[kind][number])]).stream();
    opened.set(key, new Response(stream.pipeThrough(new DecompressionStream("gzip"))).json().then((layer) => {
      Object.assign(layer, { number, at: new Map(), inTheEnd: {} });
      for (const part of partsFor(kind)) part.open?.(layer);
      return layer;
    }));
  }
  return opened.get(key);
}

// The rows of a table that is stored by column, all or those in which `key` is `value`.
function rowsOf(columns = {}, key, value) {
  const names = Object.keys(columns), rows = [];
  (columns[key ?? names[0]] ?? []).forEach((cell, i) => {
    if (key === undefined || cell === value) rows.push(Object.fromEntries(names.map((n) => [n, columns[n][i]])));
  });
  return rows;
}

function unitsAt(layer, step) {
  if (!layer.at.has(step)) {
    const units = step === lastStep || !layer.history ? rowsOf(layer.units) : rowsOf(layer.history, "step", step);
    for (const row of units) row.layer = layer.number;
    for (const [name, valueOf] of Object.entries(layer.inTheEnd)) units.forEach((row) => (row[name] = valueOf(row.unit, step)));
    layer.at.set(step, units);
  }
  return layer.at.get(step);
}

// Gives the list some columns of a table that has a row for each unit, or for each unit and step.
function listColumns(layer, table, names) {
  if (!table) return;
  const last = new Map(table.unit.map((unit, i) => [unit, i])), byStep = new Map(table.step?.map((step, i) => [`${table.unit[i]} ${step}`, i]));
  const rowOf = (unit, step) => (table.step && step != null ? byStep.get(`${unit} ${step}`) : last.get(unit));
  for (const name of names) layer.inTheEnd[name] = (unit, step) => table[name]?.[rowOf(unit, step)];
  layer.hasSteps ||= new Set(table.step).size > 1;
}

// One unit's row of an array that was packed a byte a value, or null if the page lacks it.
function unpack(layer, name, unit, step) {
  const packed = step === lastStep ? layer[name] : layer[`${name}_by_step`];
  const place = step === lastStep ? unit : (layer.followed?.unit ?? []).indexOf(unit);
  if (!packed || place < 0) return null;
  const row = step === lastStep ? place : data.steps.indexOf(step) * layer.followed.unit.length + place;
  packed.decoded ??= bytesOf(packed.bytes);
  const levels = packed.decoded.subarray(row * packed.length, (row + 1) * packed.length);
  return Array.from(levels, (level) => packed.low[row] + packed.step[row] * level);
}

const shown = (value, digits = 2) =>
  value == null ? "–" : typeof value === "number" ? value.toFixed(digits).replace(/^-(?=[0.]+$)/, "") : value;
const percent = (share) => (share == null ? "–" : `${shown(100 * share, 0)}%`);
const withInterval = (low, high, digits) => (low == null ? "" : ` (95% interval ${shown(low, digits)} to ${shown(high, digits)})`);
const median = (values) => {
  const sorted = values.filter((value) => value != null).sort((a, b) => a - b);
  return sorted.length ? (sorted[(sorted.length - 1) >> 1] + sorted[sorted.length >> 1]) / 2 : null;
};
const counted = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const atStep = (step) => (step == null ? "" : ` at step ${step.toLocaleString("en")}`);

// ---- Tables

const button = (label, onclick, more) => element("button", { type: "button", onclick, ...more }, label);
const download = (format, onclick) => button(format, onclick, { className: "download", ariaLabel: `Download as ${format}` });
const note = (...pieces) => element("p", { className: "quiet" }, ...pieces);
const quiet = (id) => element("p", { id, className: "quiet" });

// A long table shows its first rows until it is asked for the rest, so that it needs no scroll bar.
const FIRST_ROWS = 8;
function listing(name, headings, rows) {
  const line = (tag, cells, i) => element("tr", { className: i >= FIRST_ROWS ? "rest" : "" }, ...cells.map((cell, column) => {
    const made = element(tag, {}, cell);
    made.dataset.label = headings[column];
    return made;
  }));
  const table = element("table", { className: headings.length > 7 ? "stacked" : headings.length > 4 ? "wide" : "" }, // for a phone
    element("thead", {}, line("th", headings)), element("tbody", {}, ...rows.map((row, i) => line("td", row, i))));
  const all = `Show all ${counted(rows.length, "row")}`;
  const more = button(all, () => (more.textContent = table.classList.toggle("unfolded") ? "Show fewer" : all), { className: "more on-screen" });
  return [element("div", { className: "scroll" }, table), ...(rows.length > FIRST_ROWS ? [more] : []), download("CSV", () => saveCsv(name, tableRows(table)))];
}

// ---- Charts. They are drawn for white paper; in the dark theme, CSS recolours their text.

const axis = (text, more) => ({ title: { text }, zeroline: false, showgrid: false, showline: true, linecolor: GREY, automargin: true, ...more });
const upright = (x0, x1, more) => ({ type: x0 === x1 ? "line" : "rect", x0, x1, yref: "paper", y0: 0, y1: 1, ...more });
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;"); // Plotly reads tags

function band(x, low, high) {
  const edge = { x, mode: "lines", line: { width: 0 }, hoverinfo: "skip", showlegend: false };
  return [{ ...edge, y: low }, { ...edge, y: high, fill: "tonexty", fillcolor: "rgba(31,131,196,0.22)" }];
}

// `rows` gives the chart's numbers as a table, and `onPoint` is told of a click on a point.
function chart(id, name, traces, layout, { rows, onPoint }) {
  const plot = byId(id), isNew = !plot.data;
  plot.parentNode.hidden = false;
  Plotly.react(plot, traces, {
    font: { family: "system-ui, sans-serif", size: 12, color: "#222222" },
    paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)",
    margin: { l: 52, r: 8, t: 28, b: 42 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    hovermode: "closest",
    dragmode: false, // a drag scrolls the page
    ...layout,
  }, { displayModeBar: false, responsive: true });
  Object.assign(plot, { fileName: name, rows, onPoint });
  if (!isNew) return;
  plot.on("plotly_click", ({ points }) => plot.onPoint?.(points[0]));
  plot.after(element("div", {},
    download("PDF", () => savePdf(plot)),
    download("SVG", async () => save(`${plot.fileName}.svg`, decodeURIComponent((await picture(plot, "svg")).split(",")[1]))),
    download("CSV", () => saveCsv(plot.fileName, plot.rows()))));
}

const chartSpace = (id) => element("div", { hidden: true }, element("div", { id, className: "chart" }));
const hideChart = (id) => (byId(id).parentNode.hidden = true);

const WIDTH = 560, HEIGHT = 360, SHARPNESS = 5;
function picture(plot, format, scale = 1) {
  const layout = { ...plot.layout, paper_bgcolor: "white" };
  return Plotly.toImage({ data: plot.data, layout }, { format, scale, width: WIDTH, height: HEIGHT });
}

// Plotly writes no PDF in a browser, so this puts its JPEG on a page of the same size.
async function savePdf(plot) {
  const jpeg = bytesOf((await picture(plot, "jpeg", SHARPNESS)).split(",")[1]);
  const stream = (keys, content) => [`<<${keys}/Length ${content.length}>>\nstream\n`, content, "\nendstream"];
  const objects = [
    ["<</Type/Catalog/Pages 2 0 R>>"],
    ["<</Type/Pages/Kids[3 0 R]/Count 1>>"],
    [`<</Type/Page/Parent 2 0 R/MediaBox[0 0 ${WIDTH} ${HEIGHT}]/Contents 4 0 R/Resources<</XObject<</Chart 5 0 R>>>>>>`],
    stream("", `${WIDTH} 0 0 ${HEIGHT} 0 0 cm /Chart Do`),
    stream(`/Subtype/Image/Width ${WIDTH * SHARPNESS}/Height ${HEIGHT * SHARPNESS}` +
      "/ColorSpace/DeviceRGB/BitsPerComponent 8/Filter/DCTDecode", jpeg),
  ];
  const parts = ["%PDF-1.4\n"], size = () => parts.reduce((sum, part) => sum + part.length, 0);
  const index = objects.map((object, i) => {
    const start = size();
    parts.push(`${i + 1} 0 obj\n`, ...object, "\nendobj\n");
    return `${String(start).padStart(10, "0")} 00000 n \n`;
  });
  save(`${plot.fileName}.pdf`, ...parts, "xref\n0 6\n0000000000 65535 f \n", ...index,
    `trailer\n<</Size 6/Root 1 0 R>>\nstartxref\n${size()}\n%%EOF\n`);
}
