// The list of calls. Only the rows in sight exist.

const ROW_HEIGHT = 28;
const SIGNS = { same: "=", changed: "≠", moved: "↕", added: "+", missing: "−", uncompared: "·" };
const list = byId("list");

// The bars start at each tape's first call, after the program's imports, and two tapes share one scale.
for (const tape of tapes) tape.origin = tape.entries.find((entry) => !entry.background)?.start ?? 0;
const lengthOf = (tape) => tape.entries.reduce((end, entry) => Math.max(end, entry.start + entry.took), 0) - tape.origin;
const runLength = Math.max(1, ...tapes.map(lengthOf));

function bar(entry) {
  const element = el(`i.${entry.kind}`);
  element.style.left = `clamp(0%, ${((entry.start - entry.tape.origin) / runLength) * 100}%, 100% - 2px)`;
  element.style.width = `${(entry.took / runLength) * 100}%`;
  return el("span.track", element);
}

/** A host or a folder is the same row after row, so it gives way to what differs. */
function caption(entry) {
  const path = entry.kind === "file" && /^(.+)[/\\]([^/\\]+)$/s.exec(entry.operation);
  if (path) return [`${path[2]} `, el("span.quiet", path[1])];
  const url = entry.label === undefined && /^(\w+) \w+:\/\/([^/]+)(\/.*)$/s.exec(entry.operation);
  return url ? [`${url[1]} ${url[3]} `, el("span.quiet", url[2])] : (entry.label ?? entry.operation).slice(0, 300);
}

function cell(entry) {
  if (!entry) return el(".cell.absent");
  return el(
    entry.background ? ".cell.quiet" : ".cell",
    el("span.number", entry.n),
    badge(entry.kind),
    el("span.caption", caption(entry)),
    entry.otherWrites && set(el("span.flag", "other writes"), { title: OTHER_WRITES }),
    entry.otherValues && set(el("span.flag", "other values"), { title: otherValues(entry) }),
    el(entry.failed ? "span.outcome.bad" : "span.outcome", entry.outcome),
    bar(entry),
    el("span.took", entry.background ? "" : duration(entry.took)),
  );
}

function drawnRow(row, position) {
  const [a, b] = row.entries.map(cell);
  const isBoth = row.moved && row.kind === "changed";
  const title = isBoth ? "changed and moved" : row.kind;
  const sign = comparison && set(el("span.sign", SIGNS[row.kind], isBoth && SIGNS.moved), { title, "aria-label": title });
  const element = el(comparison ? `.row.${row.kind}` : ".row", a, sign, b);
  element.style.top = `${position * ROW_HEIGHT}px`;
  element.addEventListener("mousedown", () => select(row));
  const place = { "aria-posinset": position + 1, "aria-setsize": state.shown.length };
  return set(element, { id: `row-${row.at}`, role: "option", "aria-selected": row === state.selected, ...place });
}

function drawRows() {
  const first = Math.max(Math.floor(list.scrollTop / ROW_HEIGHT) - 5, 0);
  const inSight = state.shown.slice(first, first + Math.ceil(list.clientHeight / ROW_HEIGHT) + 10);
  fill(byId("rows"), inSight.map((row, at) => drawnRow(row, first + at)), !state.shown.length && nothingHere("calls"));
}

function drawTimeline() {
  byId("rows").style.height = `${state.shown.length * ROW_HEIGHT}px`;
  const after = (row) => row.at >= (state.selected?.at ?? 0);
  select(state.shown.includes(state.selected) ? state.selected : (state.shown.find(after) ?? state.shown[0]));
}

function select(row) {
  state.selected = row;
  const top = state.shown.indexOf(row) * ROW_HEIGHT;
  list.scrollTop = Math.min(Math.max(list.scrollTop, top + ROW_HEIGHT - list.clientHeight), top);
  drawRows();
  fill(byId("detail"), row && rowInFull(row)).scrollTop = 0;
  set(list, { "aria-activedescendant": row ? `row-${row.at}` : "" });
  keepPlace();
}

function moveBy(distance) {
  const { shown, selected } = state;
  if (shown.length) select(shown[Math.min(Math.max(shown.indexOf(selected) + distance, 0), shown.length - 1)]);
}

const standsOut = (row) => (comparison ? !["same", "uncompared"].includes(row.kind) : row.entries[0].failed);

function moveToNotable(forwards) {
  const notable = state.shown.filter(standsOut);
  const here = state.selected?.at;
  const next = forwards ? notable.find((row) => row.at > here) : notable.findLast((row) => row.at < here);
  if (next) select(next);
}

list.addEventListener("scroll", drawRows, { passive: true });
new ResizeObserver(() => drawRows()).observe(list);
