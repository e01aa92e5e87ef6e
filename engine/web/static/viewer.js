// Runs as their folders hold them now: a list of queries to filter, and the picked query's tree in each run.

import { Address, fillFilters, followFilters, matcher } from "./address.js";
import { button, byId, counted, duration, element, joined, number, tell } from "./dom.js";
import { outcomeName, outcomeView } from "./endings.js";
import { Explorer } from "./explorer.js";
import { between, rowsOf, sortedBy } from "./pairs.js";
import { getJson } from "./site.js";
import { clamped } from "./values.js";

const PAGE = 200;
const POLL_MS = 2000;
const NONE = "(none)";
const FILTERS = {
  subset: (row) => row.subset,
  outcome: (row) => row.attempts[0]?.outcome,
  other_outcome: (row) => row.attempts[1]?.outcome,
  between: (row) => (row.attempts.length > 1 ? between(row) : null),
};

const address = new Address(draw);
const field = (name) => byId("filters").querySelector(`[name=${name}]`);
let index = { version: "", runs: [] };
let limit = PAGE;
let shown = "";

// A menu is left alone unless its choices change, since it may be open.
function offer(menu, choices) {
  if (menu.dataset.choices === (menu.dataset.choices = JSON.stringify(choices))) return;
  menu.replaceChildren(...choices.map(([value, text]) => new Option(text, value)));
}

function chosenRuns(state, problems) {
  const named = (name) => index.runs.find((run) => run.name === name);
  for (const key of ["run", "other"].filter((key) => state[key] && state[key] !== NONE && !named(state[key]))) {
    problems.push(`There is no run “${state[key]}” here.`);
    address.markUnknown(key);
  }
  const first = named(state.run) ?? index.runs[0];
  const others = index.runs.filter((run) => run !== first);
  const second = state.other === NONE ? undefined : (others.find((run) => run.name === state.other) ?? others[0]);
  offer(byId("run"), index.runs.map(({ name }) => [name, name]));
  offer(byId("other"), [...others.map(({ name }) => name), NONE].map((name) => [name, name]));
  [byId("run").value, byId("other").value] = [first.name, second?.name ?? NONE];
  byId("runs").hidden = !others.length;
  byId("names").textContent = [first, second].filter(Boolean).map(({ name, method }) => (method && method !== name ? `${name} (${method})` : name)).join(" and ");
  return second ? [first, second] : [first];
}

function draw() {
  if (!index.runs.length) return;
  const [{ state }, problems] = [address, []];
  const runs = chosenRuns(state, problems);
  const rows = rowsOf(runs);
  for (const [name, valueOf] of Object.entries(FILTERS)) {
    const groups = [...Map.groupBy(rows, valueOf)].filter(([value]) => value);
    offer(field(name), [["", "All"], ...groups.map(([value, own]) => [value, `${name === "subset" ? value : outcomeName(value)} (${own.length})`])]);
    field(name).parentElement.hidden = groups.length < (name === "subset" && !state.subset ? 2 : 1);
  }
  byId("outcome-title").textContent = runs.length > 1 ? "A: Outcome" : "Outcome";
  problems.push(...fillFilters(byId("filters"), address));
  const matches = matcher(state.words);
  const fits = (row) => Object.entries(FILTERS).every(([name, valueOf]) => !field(name).value || valueOf(row) === field(name).value);
  const found = sortedBy({ steps: "size", tokens: "tokens", time: "seconds" }[state.sort], rows.filter((row) => fits(row) && matches(row.id, row.text)));
  const picked = state.query ? rows.find((row) => row.key === state.query) : found[0];
  if (state.query && !picked) problems.push(`There is no query “${state.query}” in ${runs.map((run) => run.name).join(" or ")}.`);
  if (Object.values(state).includes("")) problems.push("This address names nothing in these runs.");
  tell(byId("notice"), problems.join(" "));
  if (!problems.length) address.settle({ run: runs[0].name, other: runs[1]?.name ?? state.other, query: picked?.key });
  list(found, rows, picked);
  show(picked, runs);
}

// The list is one stop for the Tab key, and the arrow keys move within it.
function list(found, rows, picked) {
  const focused = byId("queries").contains(document.activeElement) && document.activeElement.value;
  const buttons = found.slice(0, Math.max(limit, found.indexOf(picked) + 1)).map(rowView);
  const current = buttons.find((each) => each.value === picked?.key);
  const moved = byId("queries").querySelector("[aria-current]")?.value !== current?.value;
  if (current) current.ariaCurrent = true;
  if (buttons.length) (current ?? buttons[0]).tabIndex = 0;
  byId("queries").replaceChildren(...buttons.map((each) => element("li", "", each)));
  if (focused) (moved ? current : buttons.find((each) => each.value === focused))?.focus({ preventScroll: !moved });
  else if (moved && current) byId("queries").scrollTop = current.offsetTop - byId("queries").clientHeight / 3;
  const having = (outcome) => rows.filter((row) => row.attempts.some((attempt) => attempt?.outcome === outcome)).length;
  const apart = ["failed", "missing"].map((outcome) => having(outcome) && `${number(having(outcome))} ${outcomeName(outcome)}`);
  tell(byId("count"), joined(`${number(found.length)} of ${counted(rows.length, "query", "queries")}`, ...apart));
  byId("more").hidden = found.length <= buttons.length;
}

function rowView({ key, text, attempts }) {
  const letter = (column) => (attempts.length > 1 ? `${"AB"[column]}: ` : "");
  const lines = attempts.map((attempt, column) => {
    const costs = attempt?.size != null && joined(counted(attempt.size, "step"), counted(attempt.tokens, "token"), attempt.seconds != null && duration(attempt.seconds));
    return attempt && element("span", "row-line", element("small", "", letter(column), costs), outcomeView(attempt.outcome));
  });
  const row = button("", () => {
    address.go({ query: key });
    byId("stage").scrollIntoView({ block: "nearest" });
  }, element("span", "row-text", element("small", "", key), text.slice(0, 300)), ...lines);
  return Object.assign(row, { value: key, tabIndex: -1 });
}

// The trees are fetched again only if their line in the list has changed.
async function show(row, runs) {
  const wanted = JSON.stringify([row, runs.map((run) => run.name)]);
  if (shown === (shown = wanted)) return;
  if (!row) return byId("picked").replaceChildren(element("p", "card blank", "No query is picked."));
  const columns = [...runs.keys()].filter((column) => row.attempts[column]);
  const names = new URLSearchParams(columns.flatMap((column) => [["run", runs[column].name], ["subset", row.attempts[column].subset]]));
  try {
    const { attempts } = await getJson(`queries/${encodeURIComponent(row.id.toWellFormed())}?${names}`);
    if (shown !== wanted) return;
    const views = attempts.map((attempt, place) => {
      const { name, model, method } = runs[columns[place]];
      const { view } = new Explorer({ ...attempt, title: runs.length > 1 ? `${"AB"[columns[place]]}: ${name}` : name, stored: true });
      view.querySelector("h2").title = joined(model, method);
      return view;
    });
    const question = clamped("card question", element("p", "text", row.text || `The run has not stored the question of query ${row.id}.`));
    byId("picked").replaceChildren(Object.assign(question, { id: "query" }), element("div", "pair", ...views));
  } catch (error) {
    if (shown !== wanted) return;
    shown = "";
    byId("picked").replaceChildren(element("p", "card blank", error.message, button("plain", draw, "Retry")));
  }
}

// A folder that is slow to read is read less often.
async function follow() {
  const started = performance.now();
  try {
    const next = document.hidden && index.version ? {} : await getJson(`queries?known=${index.version}`);
    tell(byId("stale"), "");
    if (next.runs) {
      index = next;
      draw();
    }
  } catch (error) {
    tell(byId("stale"), `The list may be out of date. ${error.message}`);
  }
  setTimeout(follow, Math.max(POLL_MS, Math.min(5 * (performance.now() - started), 15 * POLL_MS)));
}

followFilters(byId("filters"), address, { query: "" });
byId("runs").oninput = () => {
  const other = byId("other").value === byId("run").value ? "" : byId("other").value;
  address.go({ run: byId("run").value, other, query: "", ...Object.fromEntries(Object.keys(FILTERS).map((name) => [name, ""])) });
};
byId("more").onclick = () => {
  const first = byId("queries").children.length;
  limit = first + PAGE;
  draw();
  byId("queries").children[first].firstChild.focus();
};
byId("queries").onkeydown = (event) => {
  const side = { ArrowUp: "previousElementSibling", ArrowDown: "nextElementSibling" }[event.key];
  if (!side) return;
  event.preventDefault();
  const next = event.target.parentElement[side]?.firstChild;
  if (next) address.go({ query: next.value }, "arrows");
};
follow();
