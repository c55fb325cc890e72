// What every page needs: its address, its folds, and tables as CSV.
const byId = (id) => document.getElementById(id);

// Strings become text nodes, never markup: tokens are users' text.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// ---- The address is #PLACE&layer=1&unit=7: a place on the page, then the explorer's view.

function address(hash = location.hash) {
  const [first, ...rest] = hash.slice(1).split("&");
  const place = first.includes("=") ? "explorer" : first;
  return { place, view: (first.includes("=") ? [first, ...rest] : rest).join("&") };
}

function remember(hash, isNew = true) {
  try {
    if (hash !== location.hash) history[isNew ? "pushState" : "replaceState"](null, "", hash);
  } catch {} // a sandboxed frame has no history
}

let lastPlace = "";
function reveal(place) {
  lastPlace = place;
  const target = byId(place);
  if (!target) return;
  const fold = target.closest("details") ?? target.querySelector(":scope > details");
  if (fold) fold.open = true;
  target.scrollIntoView();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[href^='#']");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  const { place, view } = address(link.getAttribute("href"));
  remember(`#${[place, view || address().view].filter(Boolean).join("&")}`);
  reveal(place);
  if (view) restore(link.getAttribute("href")); // the explorer's
});
addEventListener("hashchange", () => address().place !== lastPlace && reveal(address().place));
reveal(address().place);

let folded = [];
addEventListener("beforeprint", () => {
  folded = [...document.querySelectorAll("details:not([open])")];
  for (const fold of folded) fold.open = true;
});
addEventListener("afterprint", () => folded.forEach((fold) => (fold.open = false)));

// ---- Downloads

function save(name, ...parts) {
  const href = URL.createObjectURL(new Blob(parts));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60000);
}

// A spreadsheet would run a cell such as =A1, so it gets an apostrophe. Numbers keep their sign.
function csvCell(value) {
  const text = String(value ?? "").replace(/^−(?=[\d.])/, "-").replace(/^–$/, "");
  const isFormula = /^[=+\-@\t\r]/.test(text) && !/^[+-][\d.,]+(e[+-]?\d+)?(%?$| to [+−\d.]+$)/.test(text);
  return `"${(isFormula ? "'" : "") + text.replaceAll('"', '""')}"`;
}

function saveCsv(name, rows) {
  save(`${name}.csv`, "\ufeff", ...rows.map((row) => `${row.map(csvCell).join(",")}\n`));
}

const tableRows = (table) => [...table.rows].map((row) => [...row.cells].map((cell) => cell.textContent));

for (const button of document.querySelectorAll(".listing .download")) {
  button.onclick = () => saveCsv(button.dataset.name, tableRows(button.closest(".listing").querySelector("table")));
}
