// One search, live or finished: its totals, its tools, the map of its tree, and the tree view with each step in full.

import { ANSWER, mapView } from "./map.js";
import { element, treeView } from "./tree.js";

const TONES = { solved: "solved", answered: "solved", wrong: "unsolved", failed: "unsolved", missing: "missing" };
const TOOLS_UNFOLDED = 4;
const number = (value) => value.toLocaleString("en");
const duration = (seconds) => (seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);

export function outcomeView(outcome) {
  return element("span", `outcome ${TONES[outcome] ?? ""}`, outcome);
}

export class Explorer {
  #head = element("div", "explorer-head");
  #tools = element("div", "explorer-tools");
  #map = element("div", "explorer-map");
  #steps = element("div", "explorer-steps");
  #toolsShown;
  #selected = null;
  view = element("section", "card explorer", this.#head, this.#tools, this.#map, this.#steps);

  constructor() {
    Object.assign(this.#map, { role: "group", ariaLabel: "Map of the search; the arrow keys move through it" });
    Object.assign(this.#steps, { role: "group", ariaLabel: "Steps", tabIndex: 0 });
  }

  // `search` is {title, outcome, live, cutShort, note, tools, steps, counts, seconds}.
  // What was opened or focused stays so.
  show(search) {
    const steps = marked(search);
    this.view.ariaLabel = search.title;
    this.view.classList.toggle("live", Boolean(search.live));
    const title = element("h2", "", search.title, " ", outcomeView(search.outcome));
    const note = search.note ? element("p", "text explorer-note", search.note) : "";
    this.#head.replaceChildren(title, factsView(search, steps), note);
    if (this.#toolsShown !== search.tools) this.#tools.replaceChildren(...toolsView(search.tools));
    this.#toolsShown = search.tools;

    const firstStep = (details) => details.querySelector("[data-step]").dataset.step;
    const opened = new Set([...this.#steps.querySelectorAll("details[open]")].map(firstStep));
    const focused = this.#map.contains(document.activeElement) && document.activeElement.dataset.step;
    const following = this.#steps.scrollHeight - this.#steps.scrollTop - this.#steps.clientHeight < 40;
    const wasLive = this.#steps.querySelector(".tree-busy");
    this.#map.hidden = !steps.length;
    this.#map.replaceChildren(mapView(steps, (index, keepPlace) => this.#choose(index, keepPlace)));
    this.#steps.replaceChildren(treeView(steps));
    for (const item of this.#steps.querySelectorAll("[data-step]")) annotate(item, steps[item.dataset.step]);
    for (const details of this.#steps.querySelectorAll("details")) details.open = opened.has(firstStep(details));
    this.#mark();
    if (focused) this.#node(focused)?.focus({ preventScroll: true });
    if ((search.live || wasLive) && following) this.#steps.scrollTop = this.#steps.scrollHeight;
    if (this.#selected === null && steps.length) {
      const latest = steps.findLastIndex((step) => step.chosen);
      if (latest >= 0) requestAnimationFrame(() => reveal(this.#map, this.#node(latest)));
    }
  }

  #node(index) {
    return this.#map.querySelector(`[data-step="${index}"]`);
  }

  #mark() {
    for (const each of this.view.querySelectorAll("[data-step]")) {
      each.ariaCurrent = each.dataset.step === String(this.#selected) ? "step" : null;
      if (each.matches("button")) each.tabIndex = each.dataset.step === String(this.#selected ?? 0) ? 0 : -1;
    }
  }

  #choose(index, keepPlace) {
    this.#selected = index;
    this.#mark();
    const item = this.#steps.querySelector(`[data-step="${index}"]`);
    for (let fold = item; (fold = fold.parentElement.closest("details")); ) fold.open = true;
    if (keepPlace) reveal(this.#steps, item);
    else item.scrollIntoView({ block: "nearest" });
  }
}

// Scrolls `pane` alone, where scrollIntoView would move the page too.
function reveal(pane, item) {
  if (!item) return;
  const [outer, inner] = [pane.getBoundingClientRect(), item.getBoundingClientRect()];
  const gap = (before, after) => (before < 0 ? before : Math.min(before, Math.max(after, 0)));
  const shift = (start, end) => gap(inner[start] - outer[start] - 16, inner[end] - outer[end] + 16);
  pane.scrollBy(shift("left", "right"), shift("top", "bottom"));
}

// While a search runs, the path that stands out is the one that it is on.
function marked({ steps, live, cutShort }) {
  const parents = new Set(steps.map((step) => step.parent));
  const current = new Set();
  for (let at = live ? steps.length - 1 : -1; steps[at]; at = steps[at].parent) current.add(at);
  return steps.map((step, index) => ({
    ...step,
    thought: step.state === "thinking" ? "Thinking…" : step.thought,
    arguments: step.arguments?.replace(/\n\s*/g, " "),
    chosen: step.chosen || current.has(index),
    deadEnd: step.pruned || (!live && !cutShort && !parents.has(index) && step.code !== ANSWER),
  }));
}

function annotate(item, step) {
  const { model_seconds: model, tool_seconds: tool, prompt_tokens: prompt, cached_tokens: cached } = step;
  const facts = [
    step.score != null && `score ${step.score.toFixed(2)}`,
    step.deadEnd && "dead end",
    step.simulated && "simulated reply",
    model != null && `model ${duration(model)}`,
    tool != null && step.name !== "Finish" && `tool ${duration(tool)}`,
    prompt != null && `${number(prompt)} tokens in${cached ? ` (${number(cached)} cached)` : ""}`,
    prompt != null && `${number(step.completion_tokens)} out`,
  ].filter(Boolean);
  item.classList.toggle("tree-busy", step.state === "thinking" || step.state === "calling");
  if (facts.length) item.append(element("small", "", facts.join(" · ")));
}

function factsView({ counts, seconds }, steps) {
  const sum = (name) => counts?.[name] ?? steps.reduce((total, step) => total + (step[name] ?? 0), 0);
  const tokens = counts?.tokens ?? sum("prompt_tokens") + sum("completion_tokens");
  const facts = {
    Steps: number(steps.length),
    "Dead ends": number(steps.filter((step) => step.deadEnd).length),
    Tokens: tokens > 0 && number(tokens),
    "From cache": sum("cached_tokens") > 0 && `${Math.round((100 * sum("cached_tokens")) / sum("prompt_tokens"))}%`,
    Time: seconds != null && duration(seconds),
  };
  const shown = Object.entries(facts).filter(([, value]) => value);
  return element("dl", "facts", ...shown.map(([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value))));
}

function toolsView(all) {
  const tools = (all ?? []).filter((tool) => tool.name !== "Finish");
  if (!tools.length) return [];
  const about = element("p", "text tool-about");
  const chips = tools.map(({ name, description, parameters, score }) => {
    const chip = element("button", "tool", name, score == null ? null : element("span", "", score.toFixed(2)));
    chip.ariaExpanded = "false";
    chip.onclick = () => {
      const opening = chip.ariaExpanded === "false";
      for (const other of chips) other.ariaExpanded = String(opening && other === chip);
      about.textContent = opening ? `${name}(${Object.keys(parameters?.properties ?? {}).join(", ")})\n${description ?? ""}` : "";
    };
    return chip;
  });
  const retrieved = tools.some((tool) => tool.score != null);
  const title = element("summary", "", `${tools.length} ${retrieved ? "retrieved " : ""}tool${tools.length > 1 ? "s" : ""}`);
  const list = element("details", "", title, element("div", "tools", ...chips), about);
  list.open = retrieved || tools.length <= TOOLS_UNFOLDED;
  return [list];
}
