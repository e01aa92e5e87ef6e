// The list of attempts, one page at a time, and the dialog that shows one. attempts.py writes their data.
// `element` and `treeView` come from tree.js.

const PAGE = 20;
const byId = (id) => document.getElementById(id);
const words = (key) => (key[0].toUpperCase() + key.slice(1)).replaceAll("_", " ");
const number = (value) => value.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 });
const counted = (count, noun) => (count == null ? null : `${number(count)} ${noun}${count === 1 ? "" : "s"}`);
const joined = (...parts) => parts.filter(Boolean).join(" · ");
const outcomeView = ({ outcome }) => element("span", `outcome ${outcome}`, words(outcome));
const runName = ({ run, repeat }) => (repeat ? `${run}, repeat ${repeat + 1}` : run);

function button(className, action, ...children) {
  const made = element("button", className, ...children);
  made.type = "button";
  made.addEventListener("click", action);
  return made;
}

// A `disabled` button would lose the focus, and leave the keyboard at the top of the page.
function allow(id, allowed) {
  byId(id).setAttribute("aria-disabled", String(!allowed));
}

function readAttempts({ columns, rows, queries, batch }) {
  const lowered = queries.map((query) => query.toLowerCase());
  return rows.map((row, place) => ({
    ...Object.fromEntries(columns.map((name, index) => [name, row[index]])),
    query: queries[row.at(-1)],
    lowered: lowered[row.at(-1)],
    place,
    batch: Math.floor(place / batch),
    offset: place % batch,
  }));
}

async function readDetails({ batch, offset }) {
  const bytes = Uint8Array.from(atob(byId(`batch-${batch}`).textContent), (letter) => letter.charCodeAt(0));
  const text = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return (await new Response(text).json())[offset];
}

class Viewer {
  #all;
  #listed = [];
  #position = 0;
  #wanted;

  constructor(all) {
    this.#all = all;
    byId("previous").addEventListener("click", () => this.open(this.#listed, this.#position - 1));
    byId("next").addEventListener("click", () => this.open(this.#listed, this.#position + 1));
    byId("close").addEventListener("click", () => byId("attempt").close());
    byId("attempt").addEventListener("close", () => history.replaceState(null, "", "#queries"));
  }

  async open(listed, position) {
    if (!listed[position]) return;
    [this.#listed, this.#position] = [listed, position];
    allow("previous", position > 0);
    allow("next", position + 1 < listed.length);
    await this.#show(listed[position]);
  }

  async #show(attempt) {
    this.#wanted = attempt;
    const details = await readDetails(attempt);
    if (this.#wanted !== attempt) return;
    byId("attempt-title").textContent = joined(attempt.subset, attempt.query_id);
    byId("attempt-body").replaceChildren(...this.#parts(attempt, details).filter(Boolean));
    if (!byId("attempt").open) byId("attempt").showModal();
    byId("attempt-body").scrollTop = 0;
    history.replaceState(null, "", `#attempt-${attempt.place}`);
  }

  #parts(attempt, { reason, final_answer: answer, votes, model_calls: calls, seconds, cost, tree }) {
    const titled = (title, text) => element("div", "", element("h3", "", title), element("p", "text", text));
    const facts = joined(
      attempt.cause && words(attempt.cause),
      attempt.preference && `${words(attempt.preference)} against the reference`,
      counted(attempt.tokens, "token"),
      counted(calls, "model call"),
      counted(attempt.tool_calls, "tool call"),
      counted(seconds, "second"),
      cost != null && `cost ${number(cost)}`,
      votes.length && `votes: ${votes.join(", ").replaceAll("_", " ")}`,
    );
    return [
      element("p", "text question", attempt.query),
      this.#siblings(attempt),
      element("p", "lead", facts),
      answer != null && titled("Final answer", answer),
      reason && titled("Reason", reason),
      element("h3", "", "Search tree"),
      tree.length ? treeView(tree) : element("p", "lead", "No steps were recorded."),
    ];
  }

  #siblings(attempt) {
    const same = this.#all.filter((other) => other.subset === attempt.subset && other.query_id === attempt.query_id);
    const choose = async (other) => {
      await this.#show(other);
      byId("attempt").querySelector(".sibling[aria-pressed=true]").focus();
    };
    return element("div", "siblings", ...same.map((other) => {
      const made = button("sibling", () => choose(other), element("bdi", "", runName(other)), outcomeView(other));
      made.setAttribute("aria-pressed", String(other === attempt));
      return made;
    }));
  }
}

class Listing {
  #all;
  #viewer;
  #listed = [];
  #start = 0;
  #search = document.querySelector("#filters input");
  #menus = [...document.querySelectorAll("#filters select")];

  constructor(all, viewer) {
    [this.#all, this.#viewer] = [all, viewer];
    for (const menu of this.#menus) {
      const values = [...new Set(all.map((attempt) => attempt[menu.name]))].filter(Boolean);
      const named = menu.name === "run" || menu.name === "subset";
      for (const value of values) menu.add(new Option(named ? value : words(value), value));
      menu.parentElement.hidden = values.length < (menu.name === "cause" ? 1 : 2);
    }
    byId("filters").addEventListener("input", () => this.filter());
    byId("earlier").addEventListener("click", () => this.#turnTo(this.#start - PAGE));
    byId("later").addEventListener("click", () => this.#turnTo(this.#start + PAGE));
    this.filter();
  }

  only(chosen) {
    this.#search.value = "";
    for (const menu of this.#menus) menu.value = chosen[menu.name] ?? "";
    this.filter();
    byId("queries").scrollIntoView();
    byId("attempts").querySelector("button")?.focus({ preventScroll: true });
  }

  filter() {
    const terms = this.#search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const set = this.#menus.map(({ name, value }) => [name, value]).filter(([, value]) => value);
    this.#listed = this.#all.filter((attempt) =>
      set.every(([name, value]) => attempt[name] === value) &&
      terms.every((term) => attempt.lowered.includes(term) || attempt.query_id.toLowerCase().includes(term)));
    this.#turnTo(0);
  }

  #turnTo(start) {
    const total = this.#listed.length;
    if (start < 0 || (start && start >= total)) return;
    this.#start = start;
    const shown = this.#listed.slice(start, start + PAGE);
    byId("attempts").replaceChildren(...shown.map((attempt, index) => this.#line(attempt, start + index)));
    byId("count").textContent = total
      ? `${number(start + 1)} to ${number(start + shown.length)} of ${counted(total, "attempt")}`
      : "No attempt matches.";
    allow("earlier", start > 0);
    allow("later", start + PAGE < total);
  }

  #line(attempt, position) {
    const { subset, query_id: id, cause, tokens } = attempt;
    const about = joined(runName(attempt), subset, id, cause && words(cause), counted(tokens, "token"));
    const text = element("span", "", element("bdi", "query", attempt.query.slice(0, 400) || id), element("small", "", about));
    return element("li", "", button("", () => this.#viewer.open(this.#listed, position), outcomeView(attempt), text));
  }
}

if (byId("index")) {
  const all = readAttempts(JSON.parse(byId("index").textContent));
  const viewer = new Viewer(all);
  const listing = new Listing(all, viewer);
  for (const bar of document.querySelectorAll("#failures button")) {
    bar.addEventListener("click", () => listing.only(bar.dataset));
  }
  const follow = () => viewer.open(all, Number(/^#attempt-(\d+)$/.exec(location.hash)?.[1]));
  addEventListener("hashchange", follow);
  follow();
}
