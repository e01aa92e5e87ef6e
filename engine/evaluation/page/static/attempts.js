// The report's list of attempts, one page at a time, and the dialog that shows one. document.py writes their data.

import { Address, fillFilters, followFilters, matcher } from "./address.js";
import { button, byId, capital, counted, element, joined, number, tell } from "./dom.js";
import { outcomeName, outcomeView } from "./endings.js";
import { Explorer } from "./explorer.js";
import { clamped } from "./values.js";

const PAGE = 20;
const runName = ({ run, repeat }) => (repeat ? `${run}, repeat ${repeat + 1}` : run);
const keyWords = (key) => capital(outcomeName(key));
// The part of the address that opens an attempt. `run` and `subset` are filters.
const linkTo = (attempt) => ({ query: attempt?.query_id, in: attempt?.subset, of: attempt && runName(attempt) });

// A `disabled` button would lose the focus, and leave the keyboard at the top of the page.
function allow(id, allowed) {
  byId(id).ariaDisabled = !allowed;
}

function readAttempts({ columns, rows, queries, batch }) {
  return rows.map((row, place) => ({
    ...Object.fromEntries(columns.map((name, index) => [name, row[index]])),
    query: queries[row.at(-1)],
    batch: Math.floor(place / batch),
    offset: place % batch,
  }));
}

async function readDetails({ batch, offset }) {
  const bytes = Uint8Array.from(atob(byId(`batch-${batch}`).textContent), (letter) => letter.charCodeAt(0));
  const text = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(text).json())[offset];
}

class Attempts {
  #all;
  #address = new Address(() => this.#draw());
  #menus = [...byId("filters").querySelectorAll("select")];
  #listed = [];
  #listedBy;
  #page = 1;
  #open;
  // The place in the list that Previous and Next count from, since another run's attempt may not be listed.
  #position = -1;

  constructor(all) {
    this.#all = all;
    for (const menu of this.#menus) {
      const values = [...new Set(all.map((attempt) => attempt[menu.name]))].filter(Boolean);
      const named = menu.name === "run" || menu.name === "subset";
      for (const value of values) menu.add(new Option(named ? value : keyWords(value), value));
      menu.parentElement.hidden = values.length < (menu.name === "cause" ? 1 : 2);
    }
    const go = (changes) => this.#address.go({ section: "queries", ...changes });
    const step = (id, changes) => (byId(id).onclick = () => byId(id).ariaDisabled === "true" || go(changes()));
    followFilters(byId("filters"), this.#address, { section: "queries", page: "", ...linkTo() });
    step("earlier", () => ({ page: this.#page - 1 }));
    step("later", () => ({ page: this.#page + 1 }));
    step("previous", () => linkTo(this.#listed[this.#position - 1]));
    step("next", () => linkTo(this.#listed[this.#position + 1]));
    step("close", linkTo);
    byId("attempt").onclose = () => this.#open && !byId("attempt").open && go(linkTo());
    for (const bar of document.querySelectorAll("#failures button")) {
      bar.onclick = () => {
        go({ ...Object.fromEntries(this.#menus.map(({ name }) => [name, bar.dataset[name]])), words: "", page: "", ...linkTo() });
        byId("queries").scrollIntoView();
        byId("attempts").querySelector("button")?.focus({ preventScroll: true });
      };
    }
    // A plain jump to a section would take the filters out of the address.
    for (const link of document.querySelectorAll("nav a")) {
      link.onclick = (event) => {
        event.preventDefault();
        go({ section: link.hash.slice(1) });
        Object.assign(byId(link.hash.slice(1)), { tabIndex: -1 }).focus();
        byId(link.hash.slice(1)).scrollIntoView();
      };
    }
    this.#draw();
    byId(byId("notice").hidden ? this.#address.state.section : "queries")?.scrollIntoView();
  }

  #draw() {
    const { state } = this.#address;
    const problems = fillFilters(byId("filters"), this.#address);
    this.#list(state);
    const wanted = this.#all.find((attempt) => attempt.query_id === state.query && Object.entries(linkTo(attempt)).every(([name, value]) => (state[name] ?? value) === value));
    if (state.query && !wanted) {
      problems.push(`This report has no query “${joined(state.in, state.query)}”${state.of ? ` of ${state.of}` : ""}.`);
      for (const name of Object.keys(linkTo())) this.#address.markUnknown(name);
    }
    if (Object.entries(state).some(([name, value]) => name && !value && !byId(name))) problems.push("This address names nothing in this report.");
    tell(byId("notice"), problems.join(" "));
    if (this.#listed.includes(wanted) || !this.#open) this.#position = this.#listed.indexOf(wanted);
    allow("previous", this.#position > 0);
    allow("next", this.#position + 1 < this.#listed.length);
    if (wanted !== this.#open) this.#show(wanted);
  }

  #list({ words, page }) {
    const set = this.#menus.map(({ name, value }) => [name, value]).filter(([, value]) => value);
    if (this.#listedBy === (this.#listedBy = JSON.stringify([set, words, page]))) return;
    const matches = matcher(words);
    this.#listed = this.#all.filter((attempt) => set.every(([name, value]) => attempt[name] === value) && matches(attempt.query, attempt.query_id));
    const total = this.#listed.length;
    this.#page = Math.max(1, Math.min(parseInt(page) || 1, Math.ceil(total / PAGE)));
    const start = (this.#page - 1) * PAGE;
    const shown = this.#listed.slice(start, start + PAGE);
    byId("attempts").replaceChildren(...shown.map((attempt) => this.#line(attempt)));
    byId("count").textContent = total ? `${number(start + 1)} to ${number(start + shown.length)} of ${counted(total, "attempt")}` : "No attempt matches.";
    allow("earlier", start > 0);
    allow("later", start + PAGE < total);
  }

  #line(attempt) {
    const { subset, query_id: id, cause, tokens } = attempt;
    const about = joined(runName(attempt), subset, id, cause && keyWords(cause), counted(tokens, "token"));
    const text = element("span", "", element("bdi", "query", attempt.query.slice(0, 400) || id), element("small", "", about));
    return element("li", "", button("", () => this.#address.go({ section: "queries", ...linkTo(attempt) }), outcomeView(attempt.outcome), text));
  }

  async #show(attempt) {
    const dialog = byId("attempt");
    this.#open = attempt;
    if (!attempt) return dialog.close();
    const { about, final_answer: answer, votes, model_calls: calls, cost, ...details } = await readDetails(attempt);
    if (this.#open !== attempt) return;
    const facts = joined(
      attempt.cause && keyWords(attempt.cause),
      attempt.preference && `${keyWords(attempt.preference)} against the reference`,
      calls != null && counted(calls, "model call"),
      attempt.tool_calls != null && counted(attempt.tool_calls, "tool call"),
      cost != null && `cost ${number(cost)}`,
      votes.length && `votes: ${votes.join(", ").replaceAll("_", " ")}`,
    );
    const explorer = new Explorer({ ...about, ...details, answer, title: runName(attempt), outcome: attempt.outcome, tokens: attempt.tokens, stored: true });
    const switching = document.activeElement.matches(".sibling");
    byId("attempt-title").textContent = joined(attempt.subset, attempt.query_id);
    byId("attempt-body").replaceChildren(clamped("question", element("p", "text", attempt.query)), this.#siblings(attempt), element("p", "lead", facts), explorer.view);
    if (!dialog.open) dialog.showModal();
    if (switching) dialog.querySelector(".sibling[aria-pressed=true]").focus();
    byId("attempt-body").scrollTop = 0;
  }

  #siblings(attempt) {
    const same = this.#all.filter((other) => other.subset === attempt.subset && other.query_id === attempt.query_id);
    return element("div", "siblings", ...same.map((other) => {
      const made = button("sibling", () => this.#address.go(linkTo(other)), element("bdi", "", runName(other)), outcomeView(other.outcome));
      return Object.assign(made, { ariaPressed: other === attempt });
    }));
  }
}

if (byId("index")) new Attempts(readAttempts(JSON.parse(byId("index").textContent)));
