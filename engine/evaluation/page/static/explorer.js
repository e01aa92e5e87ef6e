// The one view of a search, for the chat, the viewer and the report: its totals, its verdict, its tools, the map of its
// tree, and every step in full.

import { button, counted, duration, element, number } from "./dom.js";
import { nodesOf, outcomeView } from "./endings.js";
import { ROOMY_ROWS, canFold, mapView } from "./map.js";
import { lineView, stepView } from "./tree.js";
import { clamped } from "./values.js";
import { verdictView } from "./verdict.js";

const TOOLS_UNFOLDED = 8;

export class Explorer {
  #title = element("h2");
  #facts = element("dl", "facts");
  #clock = element("dd");
  #verdict = element("div");
  #tools = element("div");
  #map = element("div", "explorer-map");
  #mapSwitch = button("switch", () => this.#switchMap(), "Hide map");
  #foldSwitch = button("switch", () => this.#switchFolds());
  #rawSwitch = button("switch", () => this.#switchRaw(), "Raw text");
  #overview = element("div", "explorer-overview", element("div", "switches", this.#mapSwitch, this.#foldSwitch, this.#rawSwitch), this.#map);
  #steps = element("div", "explorer-steps");
  view = element("section", "card explorer", element("div", "explorer-head", this.#title, this.#facts), this.#verdict, this.#tools, this.#overview, this.#steps);

  #search;
  #tree;
  #toolsShown;
  #raw = false;
  #selected = null;
  #items = new Map();
  #opened = new Set();
  // Whether the map folds its side branches: by the user's choice, and in fact. Some may have been unfolded since.
  #folding = null;
  #folds = false;
  #unfolded = new Set();

  constructor(search) {
    Object.assign(this.#map, { role: "group", ariaLabel: "Map of the search; the arrow keys move through it" });
    Object.assign(this.#steps, { role: "group", ariaLabel: "Steps" });
    this.view.tabIndex = 0;
    this.#rawSwitch.ariaPressed = false;
    this.show(search);
  }

  // `search` is {title, outcome, steps, tools, tokens, seconds}, and is `live` while it runs. A `stored` one also has
  // {answer, stop, reason, expected, state}. What was opened or focused stays so.
  show(search) {
    const { scrollHeight, scrollTop, clientHeight } = this.view;
    const following = this.#tree && scrollHeight - scrollTop - clientHeight < 40;
    [this.#search, this.#tree] = [search, nodesOf(search)];
    this.view.ariaLabel = search.title;
    this.#title.replaceChildren(element("bdi", "", search.title), " ", outcomeView(search.outcome));
    this.#drawFacts();
    if (search.stored) this.#verdict.replaceChildren(verdictView(search, this.#raw));
    if (this.#toolsShown !== search.tools) this.#tools.replaceChildren(toolsView(search.tools));
    this.#toolsShown = search.tools;
    this.#overview.hidden = this.#steps.hidden = !search.steps.length;
    const focused = document.activeElement;
    this.#steps.replaceChildren(lineView(this.#tree.root.children, (node) => this.#item(node), this.#opened));
    if (this.#steps.contains(focused)) focused.focus({ preventScroll: true });
    this.#drawMap();
    if (following && !search.stored) this.view.scrollTop = this.view.scrollHeight;
    if (search.live && this.#selected === null) this.#reveal(search.steps.length - 1);
  }

  tick(seconds) {
    this.#clock.textContent = duration(seconds);
  }

  #drawFacts() {
    const { steps, tokens, seconds } = this.#search;
    const sum = (name) => steps.reduce((total, step) => total + (step[name] ?? 0), 0);
    const fact = (name, value) => element("div", "", element("dt", "", name), value instanceof Node ? value : element("dd", "", value));
    this.tick(seconds);
    this.#facts.replaceChildren(
      fact("Steps", number(steps.length)),
      fact("Branches", number(this.#tree.nodes.filter((node) => !node.children.length).length)),
      fact("Tokens", number(tokens || sum("prompt_tokens") + sum("completion_tokens") || null)),
      sum("cached_tokens") ? fact("From cache", `${Math.round((100 * sum("cached_tokens")) / sum("prompt_tokens"))}%`) : "",
      fact("Time", this.#clock),
    );
  }

  // A step is drawn again only if it has changed.
  #item(node) {
    const key = JSON.stringify([{ ...node.step, chosen: null }, node.end, this.#raw]);
    if (this.#items.get(node.index)?.key !== key) this.#items.set(node.index, { key, view: stepView(node, this.#raw) });
    const { view } = this.#items.get(node.index);
    view.classList.toggle("chosen", node.chosen);
    return view;
  }

  #isFolded(node) {
    return canFold(node) && this.#folds && !this.#unfolded.has(node.index);
  }

  #drawMap() {
    const { root, nodes } = this.#tree;
    const focused = this.#map.contains(document.activeElement) && document.activeElement.dataset.step;
    this.#folds = this.#folding ?? (!this.#search.live && nodes.filter((node) => node.end).length > 2 * ROOMY_ROWS);
    this.#map.replaceChildren(mapView(root, (node) => this.#isFolded(node), (node, byKey) => this.#choose(node, byKey)));
    this.#foldSwitch.hidden = this.#map.hidden || !nodes.some(canFold);
    this.#foldSwitch.textContent = nodes.some((node) => this.#isFolded(node)) ? "Unfold branches" : "Fold branches";
    this.#mark();
    if (focused) this.#node(focused)?.focus({ preventScroll: true });
  }

  #switchMap() {
    this.#map.hidden = !this.#map.hidden;
    this.#mapSwitch.textContent = this.#map.hidden ? "Show map" : "Hide map";
    this.#drawMap();
  }

  #switchFolds() {
    this.#folding = !this.#tree.nodes.some((node) => this.#isFolded(node));
    this.#unfolded.clear();
    this.#drawMap();
  }

  #switchRaw() {
    this.#rawSwitch.ariaPressed = this.#raw = !this.#raw;
    const { scrollTop } = this.view;
    this.show(this.#search);
    this.view.scrollTop = scrollTop;
  }

  #node(index) {
    return this.#map.querySelector(`[data-step="${index}"]`);
  }

  // The map is one stop for the Tab key.
  #mark() {
    const entry = this.#node(this.#selected) ?? this.#node(0);
    for (const each of this.view.querySelectorAll("[data-step]")) {
      each.ariaCurrent = each.dataset.step === String(this.#selected) ? "step" : null;
      if (each.matches("button")) each.tabIndex = each === entry ? 0 : -1;
    }
  }

  // Scrolls the map alone, where scrollIntoView would move the page too.
  #reveal(index) {
    const [outer, inner] = [this.#map, this.#node(index)].map((view) => view?.getBoundingClientRect());
    if (inner) this.#map.scrollBy(Math.max(inner.right - outer.right + 16, Math.min(inner.left - outer.left - 16, 0)), Math.max(inner.bottom - outer.bottom + 16, 0));
  }

  #choose(node, byKey) {
    this.#selected = node.index;
    if (this.#isFolded(node) && !byKey) {
      this.#unfolded.add(node.index);
      this.#drawMap();
    } else this.#mark();
    const item = this.#items.get(node.index).view;
    for (let fold = item; (fold = fold.parentElement.closest("details")); ) fold.open = true;
    const pinned = getComputedStyle(this.#overview).position === "sticky";
    item.style.scrollMarginTop = `${(pinned ? this.#overview.offsetHeight : 0) + 16}px`;
    if (pinned || !byKey) item.scrollIntoView({ block: "nearest" });
  }
}

export function signature({ name, parameters }) {
  return `${name}(${Object.keys(parameters?.properties ?? {}).join(", ")})`;
}

function toolsView(all = []) {
  const tools = all.filter((tool) => tool.name !== "Finish");
  if (!tools.length) return "";
  const about = element("div", "tool-about");
  const chips = tools.map((tool) => {
    const chip = button("tool", () => {
      const opening = chip.ariaExpanded === "false";
      for (const other of chips) other.ariaExpanded = opening && other === chip;
      about.replaceChildren(opening ? clamped("", element("p", "text", `${signature(tool)}\n${tool.description ?? ""}`)) : "");
    }, tool.name, tool.score != null && element("span", "", tool.score.toFixed(2)));
    chip.ariaExpanded = false;
    return chip;
  });
  const title = counted(tools.length, tools.some((tool) => tool.score != null) ? "retrieved tool" : "tool");
  const list = element("details", "explorer-tools", element("summary", "", title), element("div", "tools", ...chips), about);
  list.open = tools.length <= TOOLS_UNFOLDED;
  return list;
}
