// The shape of a whole search at a glance: depth runs to the right, and each new branch takes a new row.
// A first child stays on its parent's row, so little moves while the tree grows.

import { element } from "./tree.js";

export const ANSWER = 3;
const GAVE_UP = 4;
const SVG = "http://www.w3.org/2000/svg";
const ROOMY_ROWS = 7;

// `choose(index, keepPlace)` is called for a click, and with `keepPlace` for an arrow key.
export function mapView(steps, choose) {
  const root = { children: [], column: 0 };
  const nodes = steps.map((step, index) => ({ step, index, children: [] }));
  for (const node of nodes) {
    node.parent = nodes[node.step.parent] ?? root;
    node.column = node.parent.column + 1;
    node.parent.children.push(node);
  }
  let rows = 0;
  for (const waiting = [root]; waiting.length; ) {
    const node = waiting.pop();
    node.row = rows;
    if (!node.children.length) rows += 1;
    waiting.push(...node.children.toReversed());
  }

  const map = element("div", rows > ROOMY_ROWS ? "map dense" : "map", placed(element("span", "map-root"), 0, 0));
  map.style.setProperty("--columns", Math.max(1, ...nodes.map((node) => node.column)));
  for (const node of nodes) {
    node.view = placed(nodeView(node), node.row, 2 * node.column);
    node.view.onclick = () => choose(node.index);
    node.view.onkeydown = (event) => {
      const column = nodes.filter((other) => other.column === node.column).sort((a, b) => a.row - b.row);
      const next = {
        ArrowLeft: node.parent,
        ArrowRight: node.children.find((child) => child.step.chosen) ?? node.children[0] ?? node,
        ArrowUp: column[column.indexOf(node) - 1] ?? node,
        ArrowDown: column[column.indexOf(node) + 1] ?? node,
      }[event.key];
      if (!next) return;
      event.preventDefault();
      next.view?.focus();
      choose(next.index ?? node.index, true);
    };
    map.append(edge(node), node.view);
  }
  return map;
}

function placed(view, row, column, rows = 1) {
  view.style.gridArea = `${row + 1} / ${column + 1} / span ${rows}`;
  return view;
}

function edge(node) {
  const rows = node.row - node.parent.row + 1;
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(SVG, tag));
  svg.setAttribute("class", node.step.chosen ? "map-edge chosen" : "map-edge");
  svg.setAttribute("viewBox", `0 0 1 ${rows}`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  const end = rows - 0.5;
  path.setAttribute("d", rows === 1 ? "M0 .5H1" : `M0 .5Q.5 .5 .5 .9V${end - 0.4}Q.5 ${end} 1 ${end}`);
  svg.append(path);
  return placed(svg, node.parent.row, 2 * node.column - 1, rows);
}

function nodeView({ step, index }) {
  const busy = step.state === "thinking" || step.state === "calling";
  const kind = busy ? "busy" : step.code === ANSWER ? "answer" : step.code === GAVE_UP ? "given-up" : step.code ? "error" : "";
  const [title, detail] = words(step);
  const score = step.score == null ? null : element("small", "", step.score.toFixed(2));
  const view = element("button", `map-node ${kind}`, element("b", "", title), score, element("span", "", detail));
  view.classList.toggle("chosen", Boolean(step.chosen));
  view.classList.toggle("dead-end", Boolean(step.deadEnd));
  view.title = `${title} ${detail}${step.deadEnd ? " (dead end)" : ""}`;
  view.dataset.step = index;
  return Object.assign(view, { type: "button", tabIndex: -1 });
}

function words({ state, name, thought, code, arguments: text }) {
  const short = (words) => (words ?? "").slice(0, 120);
  if (state === "thinking") return ["Thinking…", ""];
  if (!name) return ["Thought", short(thought)];
  let values;
  try {
    values = Object.entries(JSON.parse(text)).filter(([key]) => key !== "return_type");
  } catch {
    values = [["", text]];
  }
  const texts = values.map(([, value]) => (typeof value === "string" ? value : JSON.stringify(value)));
  const detail = texts.filter(Boolean).join(", ");
  if (code === GAVE_UP) return ["Give up", short(detail || thought)];
  return [code === ANSWER ? "Answer" : short(name), short(detail)];
}
