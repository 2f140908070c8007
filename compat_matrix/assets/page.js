"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const text = (number) => data.texts[number];
const WAYS = { native: "Natively", dlbridge: "Through dlbridge" };
const VERDICTS = Object.keys(data.marks);
const byId = (id) => document.getElementById(id);
const filters = byId("filters").elements;

const cells = data.cells.map(([key, ...runs]) => {
  const [section, producer, consumer, name, device, fault] = key.map(text);
  const [native, dlbridge] = runs.map(([verdict, message, lines]) => (
    { verdict: text(verdict), message: text(message), lines }));
  return { section, producer, consumer, case: name, device, fault, native, dlbridge };
});
let pair = null;

// Strings become text nodes, so no message is ever read as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.flat());
  return element;
}

const classOf = (verdict) => verdict.replace(" ", "-");
const mark = (verdict) => make("span", { className: `mark ${classOf(verdict)}` }, data.marks[verdict]);
const distinct = (some, field) => [...new Set(some.map((cell) => cell[field]))];
const libraries = (some, field) => data.order.filter((name) => some.some((cell) => cell[field] === name));
const tally = (some, way) => VERDICTS
  .map((verdict) => [verdict, some.filter((cell) => cell[way].verdict === verdict).length]);

function passes(cell) {
  const wanted = (name, ...values) => !filters[name].value || values.includes(filters[name].value);
  return ["section", "device", "producer", "consumer"].every((name) => wanted(name, cell[name]))
    && wanted("case", cell.case, data.groups[cell.case])
    && wanted("verdict", cell.native.verdict, cell.dlbridge.verdict, cell.fault && "faults of dlbridge");
}

function tile(some, way) {
  if (!some.length) return "";
  const { producer, consumer } = some[0];
  const counts = tally(some, way).filter(([, count]) => count);
  const title = `${producer} → ${consumer}: ${counts.map(([v, count]) => `${count} ${v}`).join(", ")}`;
  const parts = counts.map(([verdict, count]) => make(
    "span",
    { className: classOf(verdict), style: `flex: ${count} 1 0` },
    count / some.length > 0.2 || ["wrong", "crashed", "timed out"].includes(verdict) ? data.marks[verdict] : ""));
  const button = make("button", { type: "button", title, ariaLabel: title }, parts);
  Object.assign(button.dataset, { way, producer, consumer });
  button.onclick = () => {
    pair = { producer, consumer };
    showCases(cells.filter(passes));
    if (some.length === 1) showDetail(some[0]);
    else byId("cases").scrollIntoView({ block: "start" });
  };
  return button;
}

function heatMap(shown, way) {
  const consumers = libraries(shown, "consumer");
  const rows = libraries(shown, "producer").map((producer) => {
    const own = shown.filter((cell) => cell.producer === producer);
    return make("tr", {}, make("th", { scope: "row" }, producer), consumers.map(
      (consumer) => make("td", {}, tile(own.filter((cell) => cell.consumer === consumer), way))));
  });
  const totals = tally(shown, way).map(
    ([verdict, count]) => make("span", {}, mark(verdict), `${count.toLocaleString("en")} ${verdict}`));
  const head = make("tr", {}, make("th", { className: "quiet" }, "from ↓ to →"),
    consumers.map((name) => make("th", { scope: "col" }, name)));
  return make("section", {}, make("h2", {}, WAYS[way]), make("p", { className: "totals" }, totals),
    make("table", { className: "map" }, head, rows));
}

const inPair = (item) => item.producer === pair?.producer && item.consumer === pair?.consumer;

function showCases(shown) {
  for (const button of document.querySelectorAll(".map button")) button.ariaPressed = inPair(button.dataset);
  const rows = shown.filter(inPair).map((cell) => make(
    "tr", { onclick: () => showDetail(cell) },
    make("th", { scope: "row" }, make("button", { type: "button" }, cell.case), cell.fault ? " (fault)" : ""),
    Object.keys(WAYS).map((way) => make("td", {}, mark(cell[way].verdict), `${cell[way].verdict} `,
      make("span", { className: "quiet" }, cell[way].message)))));
  byId("cases").hidden = !rows.length;
  if (!rows.length) return;
  const head = ["Case", ...Object.values(WAYS)].map((title) => make("th", { scope: "col" }, title));
  byId("cases").replaceChildren(make("h2", {}, `${pair.producer} → ${pair.consumer}`),
    make("table", {}, make("thead", {}, make("tr", {}, head)), make("tbody", {}, rows)));
}

function showDetail(cell) {
  byId("detail-title").textContent = `${cell.producer} → ${cell.consumer}, ${cell.case} on ${cell.device}`;
  byId("runs").replaceChildren(...Object.entries(WAYS).map(([way, title]) => make(
    "section", {},
    make("h3", {}, mark(cell[way].verdict), `${title}: ${cell[way].verdict}`),
    make("p", { className: "message" }, (way === "dlbridge" && cell.fault) || cell[way].message),
    make("pre", {}, cell[way].lines.map(text).join("\n")))));
  byId("detail").showModal();
}

function show() {
  const shown = cells.filter(passes);
  byId("maps").replaceChildren(...Object.keys(WAYS).map((way) => heatMap(shown, way)));
  byId("hint").textContent = shown.length
    ? "A tile is one pair of libraries, divided by verdict. Click it for its cases, and a case for its message and a script."
    : "No cell passes these filters.";
  showCases(shown);
}

function offer(name, values, all = true) {
  filters[name].append(...(all ? [new Option("all", "")] : []), ...values.map((v) => new Option(v, v)));
}

offer("section", distinct(cells, "section"), false);
offer("device", distinct(cells, "device"), false);
offer("producer", libraries(cells, "producer"));
offer("consumer", libraries(cells, "consumer"));
offer("verdict", [...VERDICTS, "faults of dlbridge"]);
offer("case", []);
const names = distinct(cells, "case");
for (const group of new Set(names.map((name) => data.groups[name]))) {
  filters.case.append(make("optgroup", { label: group }, new Option(`all of ${group}`, group),
    names.filter((name) => data.groups[name] === group).map((name) => new Option(name, name))));
}
byId("versions").textContent = `${data.platform}: ${Object.entries(data.versions)
  .map(([name, version]) => `${name} ${version ?? "(not installed)"}`).join(", ")}`;
byId("filters").onchange = show;
byId("theme").onclick = () => {
  const root = document.documentElement.dataset;
  const dark = root.theme ? root.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.theme = dark ? "light" : "dark";
};
show();
