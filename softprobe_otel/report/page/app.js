// The frame: views, search, filters and keys.

const VIEWS = { timeline: null, conversation, files, closure, summary };
const state = { view: "timeline", words: [], filters: new Set(), shown: rows, selected: undefined, from: undefined };
const [search, sheet] = [byId("search"), byId("sheet")];

/** A row must pass one chosen filter of each group. */
const filters = [
  ...(comparison ? ["changed", "moved", "added", "missing", "same"] : []).map((name) => ({
    name,
    group: "step",
    passes: (row) => row.kind === name || (name === "moved" && row.moved),
  })),
  ...[...new Set(tapes.flatMap((tape) => tape.entries.map((entry) => entry.kind)))].map((name) => ({
    name,
    group: "kind",
    passes: (row) => row.entries.some((entry) => entry?.kind === name),
  })),
  { name: "failed", group: "failed", passes: (row) => row.entries.some((entry) => entry?.failed) },
  { name: "other writes", group: "writes", passes: (row) => row.entries.some((entry) => entry?.otherWrites) },
  { name: "other values", group: "writes", passes: (row) => row.entries.some((entry) => entry?.otherValues) },
].filter((filter) => (filter.count = rows.filter(filter.passes).length));

function narrow() {
  const chosen = [...state.filters];
  const groups = [...new Set(chosen.map((filter) => filter.group))].map((group) => chosen.filter((f) => f.group === group));
  const phrases = search.value.toLowerCase().matchAll(/"([^"]+)"|\S+/g);
  state.words = [...phrases].map(([word, quoted]) => quoted ?? word);
  const escaped = state.words.map((word) => word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  sought = escaped.length ? new RegExp(`(${escaped.join("|")})`, "i") : null;
  state.shown = rows.filter((row) => groups.every((group) => group.some((f) => f.passes(row))) && rowHolds(row, state.words));
  state.from = undefined;
  byId("count").textContent = isNarrowed() ? `${number(state.shown.length)} of ${number(rows.length)}` : "";
  for (const filter of filters) set(filter.chip, { "aria-pressed": state.filters.has(filter) });
  draw();
}

function widen() {
  search.value = "";
  state.filters.clear();
  narrow();
}

function draw() {
  const render = VIEWS[state.view];
  for (const tab of byId("tabs").children) set(tab, { "aria-selected": tab.id === `tab-${state.view}` });
  byId("timeline").hidden = Boolean(render);
  byId("filters").hidden = !["timeline", "conversation"].includes(state.view);
  sheet.hidden = !render;
  fill(set(sheet, { "aria-label": state.view }), render?.()).scrollTop = 0;
  if (render) keepPlace();
  else drawTimeline();
}

function show(view, from) {
  Object.assign(state, { view, from });
  draw();
  (VIEWS[view] ? sheet : list).focus();
}

function goTo(row) {
  if (!state.shown.includes(row)) widen();
  state.selected = row;
  show("timeline");
}

let placeTimer;

/** The address names the view and the row, so it can be shared. Browsers limit how often it may change. */
function keepPlace() {
  clearTimeout(placeTimer);
  const place = state.view === "timeline" && state.selected ? `#timeline/${state.selected.at + 1}` : `#${state.view}`;
  placeTimer = setTimeout(() => history.replaceState(null, "", place), 150);
}

function followAddress() {
  const [view, position] = location.hash.slice(1).split("/");
  state.selected = rows[position - 1] ?? (comparison && rows.find(standsOut)) ?? undefined;
  show(Object.hasOwn(VIEWS, view) ? view : "timeline");
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
}

const page = () => Math.floor(list.clientHeight / ROW_HEIGHT);
const LIST_KEYS = {
  ArrowDown: () => moveBy(1),
  ArrowUp: () => moveBy(-1),
  PageDown: () => moveBy(page()),
  PageUp: () => moveBy(-page()),
  Home: () => moveBy(-Infinity),
  End: () => moveBy(Infinity),
  Enter: () => byId("detail").focus(),
};
const KEYS = {
  j: () => (sheet.hidden ? moveBy(1) : sheet.scrollBy(0, 120)),
  k: () => (sheet.hidden ? moveBy(-1) : sheet.scrollBy(0, -120)),
  n: () => (show("timeline"), moveToNotable(true)),
  p: () => (show("timeline"), moveToNotable(false)),
  c: () => show("conversation", state.selected),
  t: switchTheme,
  "/": () => (search.focus(), search.select()),
  "?": () => byId("help").showModal(),
  Escape: () => ([list, sheet].includes(document.activeElement) ? widen() : (sheet.hidden ? list : sheet).focus()),
  ...Object.fromEntries(Object.keys(VIEWS).map((view, at) => [at + 1, () => show(view)])),
};
const SEARCH_KEYS = { Escape: KEYS.Escape, Enter: KEYS.Escape, ArrowDown: KEYS.Escape };

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || event.isComposing || byId("help").open) return;
  const inList = sheet.hidden && [list, document.body].includes(event.target);
  const action = event.target === search ? SEARCH_KEYS[event.key] : (inList && LIST_KEYS[event.key]) || KEYS[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
});

function figures() {
  const [a, b] = tapes.map((tape) => tape.totals);
  const figure = (label, value, spell = number) => {
    const values = [...new Set([a, b].filter(Boolean).map((each) => (value(each) === null ? "?" : spell(value(each)))))];
    return [a, b].some((each) => each && value(each)) && el("span", el("b", values.join(" → ")), ` ${label}`);
  };
  return [
    comparison && el(comparison.equal ? "span.pill.added" : "span.pill.changed", comparison.equal ? "equal" : "different"),
    tapes.map((tape) => tape.state && el("span.pill.missing", comparison ? `${tape.name}: ${tape.state}` : tape.state)),
    figure("calls", (each) => each.calls),
    figure("to models", (each) => each.model_calls),
    figure("tokens", (each) => (each.input_tokens === null ? null : each.input_tokens + each.output_tokens)),
    figure("", (each) => each.seconds, seconds),
  ];
}

function chip(filter) {
  const toggle = () => (state.filters.delete(filter) || state.filters.add(filter), narrow());
  const style = `chip.${filter.name.replace(" ", "-")}`;
  return (filter.chip = button(style, [filter.name, el("small", number(filter.count))], toggle));
}

document.title = `${inert(tapes.map((tape) => tape.name).join(" and "))} · softprobe-otel`;
document.body.classList.toggle("two", Boolean(comparison));
fill(byId("title"), tapes.map((tape, side) => el("span", tapeName(tape, side))));
fill(byId("figures"), figures());
fill(byId("filters"), filters.map(chip));
for (const view of Object.keys(VIEWS)) {
  byId("tabs").append(set(button("tab", view, () => show(view)), { id: `tab-${view}`, role: "tab" }));
}
for (const filter of filters) set(filter.chip, { "aria-pressed": false });
search.addEventListener("input", narrow);
byId("theme").addEventListener("click", switchTheme);
byId("keys").addEventListener("click", KEYS["?"]);
addEventListener("hashchange", followAddress);
followAddress();
