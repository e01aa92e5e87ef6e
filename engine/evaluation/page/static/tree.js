// A search tree as DOM. It needs tree.css and nothing else of the page.
//
// A step is {parent, thought, name, arguments, observation, code, chosen, user}; `parent` is the index of an earlier
// step, or null. One line runs straight down: the chosen path, or else the latest. The branches that were left
// fold away beside it, so a long chain never drifts to the right. All text is set as text.

const ANSWER = 3;
const GAVE_UP = 4;
export const CODES = new Map([
  [-1, "no reply"], [1, "unknown tool"], [2, "bad input"], [ANSWER, "answer"], [GAVE_UP, "gave up"], [5, "timeout"],
  [6, "not working"], [7, "unauthorised"], [8, "not subscribed"], [9, "too many requests"], [10, "rate limit"],
  [11, "tool error"], [12, "bad reply"],
]);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child != null));
  return made;
}

// With `open`, the branches that were left start unfolded. Each step's element has its index as `data-step`.
export function treeView(steps, { open = false } = {}) {
  const root = { children: [], size: 0 };
  const nodes = steps.map((step, index) => ({ step, index, children: [], size: 1 }));
  const parentOf = (node) => nodes[node.step.parent] ?? root;
  for (const node of nodes) parentOf(node).children.push(node);
  for (const node of nodes.toReversed()) parentOf(node).size += node.size;
  return element("div", "tree", line(root.children, open));
}

function onward(siblings) {
  return siblings.find((node) => node.step.chosen) ?? siblings.at(-1);
}

function line(siblings, open) {
  const list = element("ol");
  for (let next; (next = onward(siblings)); siblings = next.children) {
    for (const [index, node] of siblings.entries()) {
      if (node !== next) list.append(branch(node, `Branch ${index + 1} of ${siblings.length}`, open));
    }
    const item = stepView(next.step);
    item.dataset.step = next.index;
    list.append(item);
  }
  return list;
}

function branch(node, title, open) {
  const path = [node];
  while (path.at(-1).children.length) path.push(onward(path.at(-1).children));
  const about = [
    path.find(({ step }) => step.name)?.step.name,
    node.size === 1 ? "1 step" : `${node.size} steps`,
    CODES.get(path.at(-1).step.code),
  ];
  const summary = element("summary", "", element("b", "", title), ` ${about.filter(Boolean).join(" · ")}`);
  const details = element("details", "", summary, line([node], open));
  details.open = open;
  return element("li", "tree-branch", details);
}

function stepView({ thought, name, arguments: values, observation, code, chosen, user }) {
  const kind = code === ANSWER ? "answer" : code === GAVE_UP ? "given-up" : code ? "error" : name ? "call" : "note";
  const item = element("li", `tree-step tree-${kind}${chosen ? " tree-chosen" : ""}`);
  const status = code ? element("span", "tree-status", CODES.get(code) ?? `code ${code}`) : null;
  if (thought) item.append(element("p", "tree-thought", thought));
  if (name || status) item.append(element("p", "tree-head", name ? element("b", "", name) : null, status));
  if (values && values.trim() !== "{}") item.append(element("pre", "tree-arguments", values));
  if (observation && code !== ANSWER && code !== GAVE_UP) item.append(element("pre", "tree-result", observation));
  if (user) item.append(element("p", "tree-user", element("b", "", "User: "), user));
  if (!item.firstChild) item.append(element("p", "tree-thought", "(an empty reply)"));
  return item;
}
