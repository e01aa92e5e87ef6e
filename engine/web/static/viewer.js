// Finished runs: a list of queries to filter, and the picked query's tree in each run.

import { Explorer, outcomeView } from "./explorer.js";
import { button, byId, option, request } from "./site.js";
import { element } from "./tree.js";

const PAGE = 200;

const { runs, queries } = await request("queries").then((reply) => reply.json(), fail);
const letter = (column) => (runs.length > 1 ? `${"AB"[column]}: ` : "");
const tests = [];
let limit = PAGE;
let picked = null;

function fail(error) {
  byId("query").textContent = `Error: ${error.message}`;
  throw error;
}

function addFilter(title, valueOf, always = true) {
  const counts = Map.groupBy(queries, valueOf);
  if (counts.size < 2 && !always) return;
  const choices = [...counts].map(([value, rows]) => option(value, `${value} (${rows.length})`));
  const select = element("select", "", option("", "All"), ...choices);
  byId("filters").append(element("label", "", title, select));
  tests.push((query) => !select.value || valueOf(query) === select.value);
}

function list() {
  const words = byId("words").value.toLowerCase().split(/\s+/);
  const found = queries.filter((query) => {
    const text = `${query.id} ${query.text}`.toLowerCase();
    return tests.every((test) => test(query)) && words.every((word) => text.includes(word));
  });
  byId("queries").replaceChildren(...found.slice(0, limit).map(rowView));
  byId("count").textContent = `${found.length} of ${queries.length} queries`;
  byId("more").hidden = found.length <= limit;
  mark();
  return found;
}

function rowView(query) {
  const name = element("small", "", [query.subset, query.id].filter(Boolean).join(" / "));
  const head = element("span", "row-head", name, ...query.outcomes.map(outcomeView));
  const row = button("", () => pick(query, true), head, element("span", "row-text", query.text.slice(0, 300)));
  row.dataset.row = query.row;
  return element("li", "", row);
}

// The list is one stop for the Tab key, and the arrow keys move within it.
function mark() {
  const rows = [...byId("queries").querySelectorAll("button")];
  const current = rows.find((row) => row.dataset.row === String(picked?.row));
  for (const row of rows) {
    row.ariaCurrent = row === current ? "true" : null;
    row.tabIndex = row === (current ?? rows[0]) ? 0 : -1;
  }
}

async function pick(query, jump = false) {
  picked = query;
  mark();
  history.replaceState(null, "", `#${query.link}`);
  const { attempts } = await request(`queries/${query.row}`).then((reply) => reply.json(), fail);
  if (picked !== query) return;
  byId("query").textContent = query.text.trim() || `Query ${query.id}`;
  const explorers = attempts.map((attempt, column) => {
    const explorer = new Explorer();
    explorer.show({ ...attempt, title: letter(column) + runs[column].name, note: attempt.answer ?? attempt.error });
    explorer.view.querySelector("h2").title = [runs[column].model, runs[column].method].filter(Boolean).join(", ");
    return explorer.view;
  });
  byId("pair").replaceChildren(...explorers);
  if (jump) byId("query").scrollIntoView({ block: "nearest" });
}

for (const [row, query] of queries.entries()) {
  Object.assign(query, { row, link: [query.subset, query.id].filter(Boolean).map((part) => encodeURIComponent(part.toWellFormed())).join("/") });
}
byId("names").textContent = runs.map((run) => (run.method && run.method !== run.name ? `${run.name} (${run.method})` : run.name)).join(" and ");
addFilter("Subset", (query) => query.subset, false);
for (const column of runs.keys()) addFilter(`${letter(column)}Outcome`, (query) => query.outcomes[column]);
if (runs.length > 1) addFilter("Between runs", ({ outcomes }) => (outcomes[0] === outcomes[1] ? "same" : "different"));

byId("filters").oninput = () => {
  limit = PAGE;
  const found = list();
  if (found.length && !found.includes(picked)) pick(found[0]);
};
byId("more").onclick = () => {
  const first = limit;
  limit += PAGE;
  list();
  byId("queries").children[first].firstChild.focus();
};
byId("queries").onkeydown = (event) => {
  const side = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" }[event.key];
  if (!side) return;
  event.preventDefault();
  const next = event.target.parentElement[side]?.firstChild;
  next?.focus();
  if (next) pick(queries[next.dataset.row]);
};
onhashchange = () => queries.length && pick(queries.find((query) => `#${query.link}` === location.hash) ?? queries[0]);
list();
onhashchange();
