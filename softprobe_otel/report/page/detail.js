// One row in full: how its calls differ, and the request and answer of each.

const OTHER_WRITES = "This answer was recorded under other writes: no recorded answer had this run's exact history.";
const otherValues = (entry) => `This answer was recorded for another value of ${entry.otherValues.join(", ")}.`;

const badge = (kind) => el(`span.badge.${kind}`, kind);
const section = (title, ...content) => content.flat(Infinity).some(Boolean) && el("section", el("h3", title), content);

function facts(pairs) {
  const known = pairs.filter(([, value]) => value !== undefined && value !== null && value !== "");
  return known.length > 0 && el("dl.facts", known.map(([name, value]) => [el("dt", name), el("dd", value)]));
}

function hexDump(bytes) {
  const lines = [];
  for (let at = 0; at < Math.min(bytes.length, 512); at += 16) {
    const line = [...bytes.subarray(at, at + 16)];
    const hex = line.map((byte) => byte.toString(16).padStart(2, "0")).join(" ");
    lines.push(`${hex.padEnd(49)}${String.fromCharCode(...line.map((byte) => (byte > 31 && byte < 127 ? byte : 46)))}`);
  }
  return el("pre", lines.join("\n"));
}

function payload(at) {
  if (at === undefined || at === null) return null;
  const source = textOf(at);
  const start = source.slice(0, 512);
  const isBinary = start.includes("\0") || start.split("\ufffd").length * 8 > start.length + 8;
  const note = isBinary ? "Binary; at most 512 bytes are shown." : blobs[at].cut && "Only the first 2 MiB are in this page.";
  return [isBinary ? hexDump(bytesOf(at)) : code(source), note && el("p.quiet", note)];
}

function raised(at) {
  if (at === undefined) return null;
  const { classes, message: said } = parsed(textOf(at))?.$exception ?? {};
  const summary = Array.isArray(classes) && el("p.notice.bad", `${classes[0]}: ${said}`);
  return [summary, folded("The exception as taped", () => payload(at), !summary)];
}

/** A clock's readings are steps from the one before, with @ before one that stands alone. */
function firstReading(entry, head, values) {
  const first = values.split(" ", 1)[0];
  if (entry.kind !== "clock" || !head.ticks_per_second) return values.length > 80 ? `${values.slice(0, 80)}…` : values;
  const seconds = Number(first.replace(/[@_]/g, "")) / head.ticks_per_second;
  return `from ${(head.zone && new Date(seconds * 1000).toJSON()) || `${seconds} s`}`;
}

function readings(entry, head) {
  const stretches = entry.body === undefined ? null : parsed(textOf(entry.body));
  if (!Array.isArray(stretches)) return payload(entry.body);
  const line = ({ function: reader, values }) => [
    reader,
    `${counted(String(values).split(" ").length, "reading")}: ${firstReading(entry, head, String(values))}`,
  ];
  return [facts(stretches.slice(0, 200).map(line)), folded("As taped", () => payload(entry.body))];
}

function headers(head) {
  if (!Array.isArray(head.headers) || !head.headers.length) return null;
  return folded(counted(head.headers.length, "header"), () => el("pre", head.headers.join("\n")));
}

function attachments(entry) {
  const shown = Object.entries(entry.attachments ?? {}).filter(([name]) => !/^(files$|file:|stderr$)/.test(name));
  return shown.map(([name, at]) => folded(name, () => payload(at)));
}

function turnParts(entry, head) {
  const { turn } = entry;
  const history = turn.continues && el("p.quiet", "After the conversation of ", entryLink(entry.tape.entries[turn.continues - 1]));
  return [
    section("Sent", history, turn.sent.map((at) => message(at))),
    section("Answer", answers(entry)),
    section(
      "On the wire",
      folded("The whole request", () => payload(entry.request)),
      folded(`The answer as it came, ${size(entry.size)}`, () => payload(entry.body)),
      headers(head),
    ),
  ];
}

function commandParts(entry) {
  const { cwd, input } = parsed(textOf(entry.request))?.params ?? {};
  return [
    section("Command", el("pre.shell", entry.operation), facts([["in", cwd], ["after edits to", entry.edits?.join(", ")]]), folded("As matched", () => payload(entry.request))),
    section("Input", typeof input === "string" && input && code(input)),
    section("Output", payload(entry.body)),
    section("Standard error", payload(entry.attachments?.stderr)),
  ];
}

function plainParts(entry, head) {
  const isHttp = Array.isArray(head.headers);
  const body = entry.background && entry.kind !== "file" ? readings(entry, head) : payload(entry.body);
  const aboutIt = isHttp ? headers(head) : entry.head !== undefined && folded("Details", () => payload(entry.head), !body);
  return [
    section("Request", payload(entry.request), entry.upload !== undefined && folded("Upload", () => payload(entry.upload))),
    section(entry.kind === "file" ? "Found" : "Answer", body, aboutIt),
  ];
}

function entryInFull(entry) {
  const head = (entry.head !== undefined && parsed(textOf(entry.head))) || {};
  const parts = entry.turn ? turnParts : "returncode" in head ? commandParts : plainParts;
  const traits = [entry.readOnly && "read-only", entry.redacted && "secrets redacted", entry.parent && `caused by ${entry.parent}`];
  const timing = `${duration(entry.took)}, from ${duration(entry.start)}`;
  return el(
    "article",
    el("h2", el("span.quiet", `#${entry.n}`), badge(entry.kind), el("span.name", entry.operation)),
    el("p.about", el(entry.failed ? "span.bad" : "span", entry.outcome), [timing, entry.site, ...traits].map((each) => each && el("span", each))),
    entry.otherWrites && el("p.notice", OTHER_WRITES),
    entry.otherValues && el("p.notice", otherValues(entry)),
    raised(entry.error),
    parts(entry, head),
    section("Files changed", changeList(entry.changes ?? [])),
    attachments(entry),
  );
}

function difference({ part, field, a, b, lines }) {
  const name = el(".field", el("span.quiet", part), " ", field);
  if (lines) return el(".difference", name, patch(lines));
  const absent = () => el("span.quiet", "(absent)");
  const sides = a !== undefined && b !== undefined ? contrasted(a, b) : [a ?? absent(), b ?? absent()];
  return el(".difference", name, el(".pair", el("pre.missing", sides[0]), el("pre.added", sides[1])));
}

function rowInFull(row) {
  if (!comparison) return entryInFull(row.entries[0]);
  const lack = (side) => el("p.empty", `Not on ${tapes[side].name}.`);
  return [
    row.kind === "uncompared" && el("p.notice.same", "Readings and checks on files are not compared."),
    row.moved && el("p.notice.moved", "This call came at another point of the run."),
    section(counted(row.differences.length, "difference"), row.differences.map(difference)),
    el(".pair", row.entries.map((entry, side) => (entry ? entryInFull(entry) : lack(side)))),
  ];
}

function fileChange(change, link) {
  const lines = change.lines ?? [];
  const [added, missing] = ["+", "-"].map((sign) => lines.filter((line) => line[0] === sign).length);
  const sums = lines.length > 0 && [el("span.added", `+${added}`), el("span.missing", `−${missing}`)];
  const title = el(".signature", el("b", change.path), el("span.quiet", change.action), sums, link);
  return el(".call", title, change.lines ? patch(lines) : payload(change.content));
}

function changeList(changes) {
  const minor = changes.filter((change) => change.minor);
  const names = () => el("pre", minor.map((change) => `${change.path}  (${change.action})`).join("\n"));
  return [
    growing(changes.filter((change) => !change.minor), (change) => fileChange(change)),
    minor.length > 0 && folded(`${counted(minor.length, "file")} of version control and caches`, names),
  ];
}

for (const tape of tapes) {
  for (const entry of tape.entries) entry.tape = tape;
  for (const change of tape.changes) (tape.entries[change.n - 1].changes ??= []).push(change);
}
