// A word's learning curve. Words are the user's text, so they only ever become text nodes.
const WIDTH = 360, HEIGHT = 220, LEFT = 42, RIGHT = 16, ABOVE = 12, BELOW = 36, MOST_OFFERED = 12;
const whole = (value) => Math.round(value).toLocaleString("en");
const rowOf = new Map(data.words.map(([word], row) => [word, row]));

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function chart(row) {
  const [word, , , , learnedAt, chance, least] = data.words[row], curve = data.curves[row];
  const [first, last] = [data.steps[0], data.steps.at(-1)].map(Math.log1p);
  const top = 1.08 * Math.max(chance, ...curve), floor = HEIGHT - BELOW;
  const x = (step) => LEFT + ((Math.log1p(step) - first) / (last - first)) * (WIDTH - LEFT - RIGHT);
  const y = (bits) => floor - (bits / top) * (floor - ABOVE);
  const text = (words, x, y, anchor = "middle", more = {}) =>
    shape("text", { x, y, "text-anchor": anchor, fill: "currentColor", "font-size": 11, ...more }, words);
  const line = (points, stroke, more = {}) => shape("polyline", { points: points.join(" "), fill: "none", stroke, ...more });
  const level = (name, bits, dashes, at, anchor) => [
    line([LEFT, y(bits), WIDTH - RIGHT, y(bits)], "var(--quiet)", { "stroke-dasharray": dashes }),
    text(name, at, y(bits) + (anchor === "end" ? -4 : 12), anchor, { fill: "var(--quiet)" }),
  ];
  const ends = [data.steps[0], data.steps.at(-1)];
  const decades = Array.from({ length: 12 }, (_, power) => 10 ** power).filter(
    (step) => x(step) > LEFT + 30 && x(step) < WIDTH - RIGHT - 30,
  );
  const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
  const tick = [1, 2, 5, 10, 20, 50, 100, 200, 500].find((size) => top / size <= 6) ?? 1000;
  const heights = Array.from({ length: Math.floor(top / tick) + 1 }, (_, n) => n * tick);
  const halfway = (chance + least) / 2;
  return shape(
    "svg",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `Surprisal of ${word} over training`, style: "width: 100%; max-width: 480px" },
    line([LEFT, ABOVE, LEFT, floor, WIDTH - RIGHT, floor], "currentColor"),
    ...[...ends, ...decades].flatMap((step) => [line([x(step), floor, x(step), floor + 3], "currentColor"), text(brief.format(step), x(step), floor + 15)]),
    ...heights.map((bits) => text(String(bits), LEFT - 5, y(bits) + 4, "end")),
    text("Training step", (LEFT + WIDTH - RIGHT) / 2, HEIGHT - 4),
    text("Surprisal (bits)", -(ABOVE + floor) / 2, 11, "middle", { transform: "rotate(-90)" }),
    ...level("chance", chance, "5 3", WIDTH - RIGHT, "end"),
    ...(learnedAt === null ? [] : level("halfway", halfway, "1 3", LEFT + 4, "start")),
    line(data.steps.map((step, n) => [x(step), y(curve[n])]), "var(--blue)", { "stroke-width": 1.6 }),
    ...data.steps.map((step, n) =>
      shape("circle", { cx: x(step), cy: y(curve[n]), r: 2.4, fill: "var(--blue)" }, shape("title", {}, `${curve[n]} bits at step ${whole(step)}`)),
    ),
    ...(learnedAt === null ? [] : [shape("circle", { cx: x(learnedAt), cy: y(halfway), r: 5, fill: "none", stroke: "var(--red)", "stroke-width": 1.6 })]),
  );
}

const field = element("input", { type: "search", ariaLabel: "Word", autocapitalize: "off", spellcheck: false, style: "font: inherit; max-width: 100%" });
const [offers, verdict, picture] = [element("p", {}), element("p", { role: "status" }), element("div", {})];

function show() {
  const typed = field.value.trim().normalize(), lower = typed.toLowerCase();
  const near = data.words.map(([word]) => word).filter((word) => word.toLowerCase().startsWith(lower));
  const word = rowOf.has(typed) ? typed : near.find((each) => each.toLowerCase() === lower);
  const offer = (each) => element("button", { type: "button", style: "margin-right: 12px", onclick: () => ((field.value = each), show()) }, each);
  offers.replaceChildren(...near.filter((each) => each !== word).slice(0, MOST_OFFERED).map(offer));
  picture.replaceChildren(...(word === undefined ? [] : [chart(rowOf.get(word))]));
  if (word === undefined) return verdict.replaceChildren(typed && `“${typed}” is not among the measured words.`);
  const [, frequency, tag, outcome, learnedAt] = data.words[rowOf.get(word)];
  const when = outcome === data.learned ? `${outcome} at step ${whole(learnedAt)}` : outcome;
  verdict.replaceChildren(element("b", {}, word), ` (${tag ? `${tag}, ` : ""}${whole(frequency)} in the training text): ${when}.`);
}

field.oninput = show;
field.value = data.words[0]?.[0] ?? "";
root.append(field, offers, verdict, picture);
show();
