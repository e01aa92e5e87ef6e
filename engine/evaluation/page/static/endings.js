// How calls, branches and searches end, in plain words.

import { counted, element } from "./dom.js";

export const ANSWER = 3;
export const GAVE_UP = 4;
export const CODES = new Map([
  [-1, "no reply"], [1, "unknown tool"], [2, "bad input"], [5, "timeout"], [6, "not working"], [7, "unauthorised"],
  [8, "not subscribed"], [9, "too many requests"], [10, "rate limit"], [11, "tool error"], [12, "bad reply"],
]);
export const CUT = "The reply reached its token limit, so it is cut short.";
export const IN_DOUBT = "This call cannot be undone, and it may have taken effect.";

// For a step's `end`: a label, and a sentence. The last three are for a search that the chat did not see to its end.
const ENDS = {
  answer: ["answer", "The model gave its answer."],
  gave_up: ["gave up", "The model gave up on this branch."],
  depth: ["depth limit", "This branch reached the limit on its depth or its steps."],
  loop: ["loop", "This branch kept repeating a call, with the same result."],
  overflow: ["context full", "This branch grew too long for the model's context."],
  pruned: ["dropped", "The search dropped this branch."],
  left: ["left open", "The search went on elsewhere, and did not come back."],
  seconds: ["time limit", "The search reached its time limit."],
  tokens: ["token budget", "The search spent its budget of tokens."],
  model_calls: ["call budget", "The search spent its budget of model calls."],
  tool_calls: ["call budget", "The search spent its budget of tool calls."],
  unrecorded: ["no reason stored", "The stored path ends here, and its file does not say why."],
  stopped: ["stopped", "The search was stopped here."],
  failed: ["failed", "The search failed here."],
  unseen: ["no reply seen", "No reply had arrived when the search ended. If the model replied just then, a call may have begun."],
};
// An attempt that is set apart has no verdict.
const TONES = { solved: "good", answered: "good", wrong: "bad", unsolved: "bad", failed: "apart", missing: "apart", judge_error: "apart", waiting: "busy", searching: "busy" };

export const endWords = (end) => ENDS[end] ?? [end, `This branch ended: ${end}.`];
export const outcomeName = (outcome) => ({ failed: "failed to run", missing: "not run" })[outcome] ?? outcome.replaceAll("_", " ");
export const outcomeView = (outcome) => element("span", `outcome ${TONES[outcome] ?? ""}`, outcomeName(outcome));
export const isBusy = (step) => step.state === "thinking" || step.state === "calling";

export function stepKind({ code, name, in_doubt: doubt }) {
  return doubt ? "doubt" : code === ANSWER ? "answer" : code === GAVE_UP ? "given-up" : code ? "error" : name ? "call" : "note";
}

// The steps as linked nodes, each leaf with its `end`. While a search runs, the chosen path is the one that it is on.
export function nodesOf({ steps, live }) {
  const root = { children: [], size: 0, chosen: true };
  const nodes = steps.map((step, index) => ({ step, index, children: [], size: 1, chosen: Boolean(step.chosen) }));
  for (const node of nodes) (node.parent = nodes[node.step.parent] ?? root).children.push(node);
  for (const node of nodes.toReversed()) node.parent.size += node.size;
  for (let node = live && nodes.at(-1); node; node = node.parent) node.chosen = true;
  for (const node of nodes.filter(({ children }) => !children.length)) {
    node.end = node.step.end ?? { [ANSWER]: "answer", [GAVE_UP]: "gave_up" }[node.step.code] ?? (live ? null : "unrecorded");
  }
  return { root, nodes };
}

// Such as "gave up ×2, depth limit", for the branches below a node.
export function endsBelow(top) {
  const counts = new Map();
  for (const waiting = [top]; waiting.length; ) {
    const { end, children } = waiting.pop();
    if (end) counts.set(endWords(end)[0], (counts.get(endWords(end)[0]) ?? 0) + 1);
    waiting.push(...children.toReversed());
  }
  return [...counts].map(([label, count]) => (count > 1 ? `${label} ×${count}` : label)).join(", ");
}

export function whyNoAnswer(search) {
  const { stop } = search;
  if (stop === "answer") return "The model's answer is empty.";
  if (stop in ENDS) return `No answer. ${ENDS[stop][1]}`;
  const { root, nodes } = nodesOf(search);
  const ends = nodes.filter((node) => node.end);
  const why = ends.length === 1 ? endWords(ends[0].end)[1].replace(/this branch/i, (words) => `${words.slice(0, 2)}e only branch`) : `All ${counted(ends.length, "branch", "branches")} ended: ${endsBelow(root)}.`;
  return `No answer. ${ends.length ? why : ""}${stop === "committed" ? " The search could not back up past a call that cannot be undone." : ""}`.trim();
}
