// The views that are read from top to bottom.

const BATCH = 30;
const OWN_WRITES = "The tape does not hold what was written to these. A replay with --keep-files DIR gives these files.";
const LEVELS = {
  hermetic: "The tape holds nothing from outside.",
  pinned_external: "Something outside is fixed by its digest.",
  recorded_external: "All that is listed here is served from the tape on replay.",
};

/** Items are drawn a batch at a time, as their end comes into sight. */
function growing(items, render, start = 0) {
  if (!items.length) return null;
  const element = el(".growing");
  let [first, last] = [start, start];
  const earlier = button("plain.more", "Show earlier", () => {
    earlier.after(add(document.createDocumentFragment(), items.slice(Math.max(first - BATCH, 0), first).map(render)));
    first = Math.max(first - BATCH, 0);
    earlier.hidden = !first;
  });
  const later = button("plain.more", "Show more", () => grow());
  const watcher = new IntersectionObserver((seen) => seen.at(-1).isIntersecting && grow());
  const grow = () => {
    later.before(add(document.createDocumentFragment(), items.slice(last, (last += BATCH)).map(render)));
    later.hidden = last >= items.length;
    watcher.disconnect();
    if (!later.hidden) watcher.observe(later);
  };
  earlier.hidden = !first;
  element.append(earlier, later);
  grow();
  return element;
}

const isNarrowed = () => state.words.length > 0 || state.filters.size > 0;
const nothingHere = (what) => el("p.empty", isNarrowed() ? `No ${what} match. Esc clears the search and filters.` : `No ${what}.`);
const entryLink = (entry) => set(button("link", `#${entry.n}`, () => goTo(entry.row)), { title: "Show in the timeline" });
const sideBySide = (render) => el(comparison ? ".pair" : ".column", tapes.map((tape, side) => el("", render(tape, side))));
const tapeName = (tape, side) => [comparison && el(`span.side.side${side}`, "AB"[side]), tape.name];
const tapeHeading = (tape, side) => comparison && el("h2", tapeName(tape, side));

function conversation() {
  const turns = state.shown.filter((row) => row.entries.some((entry) => entry?.turn));
  const render = (row) => {
    const sides = row.entries.map((entry, side) => (entry?.turn ? turnInConversation(entry, side) : el("")));
    return comparison ? el(`.pair.step.${row.kind}`, el("span.verdict", row.kind), sides) : sides;
  };
  const start = state.from ? Math.max(turns.findLastIndex((row) => row.at <= state.from.at), 0) : 0;
  const names = comparison && sideBySide(tapeHeading);
  return el(comparison ? "" : ".column", names, growing(turns, render, start) ?? nothingHere("model turns"));
}

function files() {
  const isSought = (...texts) => holdsAll([texts.flat().join("\n").toLowerCase()], state.words);
  return sideBySide((tape, side) => {
    const changes = tape.changes.filter((c) => !c.minor && isSought(c.path, c.lines ?? searchedText(c.content, true)));
    const byCalls = new Set(tape.changes.map((change) => change.path));
    const left = tape.written.filter(([path]) => isSought(path) && !byCalls.has(path));
    const read = tape.entries.filter((entry) => entry.kind === "file" && !entry.background && rowHolds(entry.row, state.words));
    const cause = (change) => el("span.cause", entryLink(tape.entries[change.n - 1]), caption(tape.entries[change.n - 1]));
    const line = (...parts) => el(".line", parts.map((part) => el("span", part)));
    const parts = [
      section("Changed", growing(changes, (change) => fileChange(change, cause(change)))),
      section("Also written by the program", left.length > 0 && el("p.quiet", OWN_WRITES), growing(left, (write) => line(...write))),
      section("Read or used", growing(read, (entry) => line(entry.operation, entry.outcome, size(entry.size), entryLink(entry)))),
    ];
    return [tapeHeading(tape, side), parts.some(Boolean) ? parts : nothingHere("files")];
  });
}

function closure() {
  return sideBySide((tape, side) => {
    const found = tape.dependencies.filter((need) => holdsAll([need.join(" ").toLowerCase()], state.words));
    const line = ([, operation, provider, site, count]) =>
      el(".line", el("span", operation), el("span", site), el("span", provider), el("span", `× ${number(count)}`));
    const groups = [...new Set(found.map((need) => need[0]))].map((category) =>
      section(category, growing(found.filter((need) => need[0] === category), line)),
    );
    const level = el("p.level", el("b", tape.level), " ", LEVELS[tape.level]);
    const limit = el("p.quiet", "What ran live or could not be taped is not on a tape; --closure FILE reports that for a run.");
    return [tapeHeading(tape, side), level, limit, groups.length ? groups : nothingHere("dependencies")];
  });
}

const seconds = (value) => duration(value * 1e6);
const TOTALS = [
  ["calls", "Calls", number],
  ["model_calls", "Model calls", number],
  ["tool_calls", "Tool calls asked for", number],
  ["input_tokens", "Input tokens", number],
  ["output_tokens", "Output tokens", number],
  ["seconds", "Time", seconds],
  ["model_seconds", "Time in models", seconds],
];

function totals() {
  const line = ([name, label, spell]) => {
    const values = tapes.map((tape) => tape.totals[name]);
    const [a, b] = values;
    const change = comparison && a !== null && b !== null && a !== b && (b < a ? "−" : "+") + spell(Math.abs(b - a));
    const cells = values.map((value) => el("td", value === null ? "unknown" : spell(value)));
    return el("tr", el("th", label), cells, comparison && el("td.quiet", change));
  };
  const heading = comparison && el("tr", el("th"), tapes.map((tape, side) => el("td", tapeName(tape, side))), el("td", "change"));
  return el("table", heading, TOTALS.map(line));
}

function summary() {
  const first = comparison && rows.find(standsOut);
  const firstEntry = first && first.entries.findLast(Boolean);
  const about = (tape) => [
    ["episode", tape.episode],
    ["recorded", tape.started ? new Date(tape.started).toUTCString() : ""],
    ["state", tape.state],
    ["input", tape.input && code(tape.input)],
    ["ignores", tape.ignore.join(", ")],
    ["secret variables", tape.secrets.join(", ")],
  ];
  return el(
    comparison ? "" : ".column",
    section("Final answer", sideBySide((tape) => el(".message.assistant", tape.finalAnswer ? prose(tape.finalAnswer) : el("span.quiet", "none")))),
    first && section("First divergence", el("p", entryLink(firstEntry), ` ${first.kind}: `, caption(firstEntry)), first.differences.map(difference)),
    comparison && section("The run as a whole", comparison.differences.map((at) => difference(shared[at]))),
    section("Totals", totals()),
    section("Recording", sideBySide((tape) => facts(about(tape)))),
  );
}
