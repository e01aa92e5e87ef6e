// The shape of a whole search at a glance: depth runs to the right, and each new branch takes a new row.
// A first child stays on its parent's row, so little moves while the tree grows.

import { button, counted, element, joined } from "./dom.js";
import { ANSWER, GAVE_UP, endWords, endsBelow, isBusy, stepKind } from "./endings.js";
import { parsed, plainText } from "./values.js";

const SVG = "http://www.w3.org/2000/svg";
export const ROOMY_ROWS = 5;

// A branch that leaves the chosen path can be folded into its first step.
export const canFold = (node) => !node.chosen && node.parent.chosen && node.children.length > 0;

// `choose(node, byKey)` is called for a click or an arrow key.
export function mapView(root, isFolded, choose) {
  const places = [];
  let rows = 0;
  for (const waiting = [{ node: root, column: 0 }]; waiting.length; ) {
    const place = waiting.pop();
    place.row = rows;
    place.folded = place.node !== root && isFolded(place.node);
    place.below = place.folded ? [] : place.node.children.map((node) => ({ node, parent: place, column: place.column + 1 }));
    if (!place.below.length) rows += 1;
    waiting.push(...place.below.toReversed());
    if (place.parent) places.push(place);
  }

  const map = element("div", rows > ROOMY_ROWS ? "map dense" : "map", placed(element("span", "map-root"), 0, 0));
  map.style.setProperty("--columns", places.reduce((most, place) => Math.max(most, place.column), 1));
  for (const place of places) {
    const { node, row, column, below } = place;
    place.view = placed(nodeView(node, () => choose(node)), row, 2 * column);
    place.view.onkeydown = (event) => {
      const level = places.filter((other) => other.column === column);
      const next = {
        ArrowLeft: column > 1 ? place.parent : place,
        ArrowRight: below.find((child) => child.node.chosen) ?? below[0] ?? place,
        ArrowUp: level[level.indexOf(place) - 1] ?? place,
        ArrowDown: level[level.indexOf(place) + 1] ?? place,
      }[event.key];
      if (!next) return;
      event.preventDefault();
      next.view.focus();
      choose(next.node, true);
    };
    map.append(edgeView(place), place.view);
    const label = place.folded ? joined(`+${counted(node.size - 1, "step")}`, endsBelow(node)) : endLabel(node);
    if (!label) continue;
    const after = placed(element("small", place.folded ? "map-end folded" : "map-end", label), row, 2 * column + 1);
    after.style.gridColumnEnd = "-1";
    if (place.folded) after.onclick = place.view.onclick;
    map.append(after);
  }
  return map;
}

function endLabel({ end, step }) {
  return joined(step.in_doubt && "possibly done", step.cut && "cut short", end && end !== "answer" && end !== "gave_up" && endWords(end)[0]);
}

function placed(view, row, column, rows = 1) {
  view.style.gridArea = `${row + 1} / ${column + 1} / span ${rows}`;
  return view;
}

function edgeView({ node, parent, row, column }) {
  const rows = row - parent.row + 1;
  const [svg, path] = ["svg", "path"].map((tag) => document.createElementNS(SVG, tag));
  svg.setAttribute("class", node.chosen ? "map-edge chosen" : "map-edge");
  svg.setAttribute("viewBox", `0 0 1 ${rows}`);
  svg.setAttribute("preserveAspectRatio", "none");
  svg.setAttribute("aria-hidden", "true");
  const end = rows - 0.5;
  path.setAttribute("d", rows === 1 ? "M0 .5H1" : `M0 .5Q.5 .5 .5 .9V${end - 0.4}Q.5 ${end} 1 ${end}`);
  svg.append(path);
  return placed(svg, parent.row, 2 * column - 1, rows);
}

function nodeView({ step, index, chosen, end }, onclick) {
  const [title, detail] = nodeWords(step).map((words) => (words ?? "").slice(0, 120));
  const score = step.score != null && element("small", "", step.score.toFixed(2));
  const view = button(`map-node ${isBusy(step) ? "busy" : stepKind(step)}`, onclick, element("b", "", title), score, element("span", "", detail));
  view.classList.toggle("chosen", chosen);
  view.classList.toggle("dead-end", Boolean(end) && end !== "answer");
  view.dataset.step = index;
  return Object.assign(view, { title: joined(title, detail, end && endWords(end)[1]), tabIndex: -1 });
}

function nodeWords({ state, name, thought, code, arguments: text }) {
  if (state === "thinking") return ["Thinking…", ""];
  if (!name) return [thought ? "Thought" : "No reply", thought];
  const values = Object.entries(parsed(text) ?? [text ?? ""]).filter(([key]) => key !== "return_type");
  const detail = values.map(([, value]) => plainText(value)).filter(Boolean).join(", ");
  return code === GAVE_UP ? ["Give up", detail || thought] : [code === ANSWER ? "Answer" : name, detail];
}
