// Every step in full. One line runs straight down: the chosen path, or else the latest. The branches that were left
// fold away beside it, so a long chain never drifts to the right.

import { counted, duration, element, joined, number } from "./dom.js";
import { ANSWER, CODES, CUT, GAVE_UP, IN_DOUBT, endWords, endsBelow, isBusy, stepKind } from "./endings.js";
import { clamped, parsed, plainText, rawView, resultView, textView, valueView } from "./values.js";

// `itemOf(node)` gives a step's element. `opened` holds the index of the first step of each unfolded branch.
export function lineView(siblings, itemOf, opened) {
  const list = element("ol", "line");
  for (let next; (next = siblings.find((node) => node.chosen) ?? siblings.at(-1)); siblings = next.children) {
    for (const [place, node] of siblings.entries()) {
      if (node === next) continue;
      const about = joined(node.step.name !== "Finish" && node.step.name, counted(node.size, "step"), endsBelow(node));
      const summary = element("summary", "", element("b", "", `Branch ${place + 1} of ${siblings.length}`), ` ${about}`);
      const details = element("details", "", summary, lineView([node], itemOf, opened));
      details.open = opened.has(node.index);
      details.ontoggle = () => opened[details.open ? "add" : "delete"](node.index);
      list.append(element("li", "tree-branch", details));
    }
    list.append(itemOf(next));
  }
  return list;
}

// With `raw`, each text is exactly as it is stored.
export function stepView({ step, index, end }, raw) {
  const { reasoning, thought, name, arguments: given, observation, code, user } = step;
  const part = (className, text, view) => Boolean(text) && clamped(className, raw ? rawView(text) : view(text));
  const ends = code === ANSWER || code === GAVE_UP;
  const title = ends && name === "Finish" && !raw ? (code === ANSWER ? "Answer" : "Give up") : name;
  const status = step.in_doubt ? "possibly done" : step.state === "calling" ? "running…" : CODES.get(code);
  const parts = [
    Boolean(reasoning) && element("details", "tree-reasoning", element("summary", "", "Reasoning"), part("", reasoning, textView)),
    part("tree-thought", thought, textView),
    Boolean(title || status) && element("p", "tree-head", title && element("b", "", title), status && element("span", "tree-status", status)),
    (raw || (code !== GAVE_UP && given?.trim() !== "{}")) && part("tree-arguments", given, code === ANSWER ? answerView : argumentsView),
    (raw || !ends) && part("tree-result", observation, resultView),
  ].filter(Boolean);
  const silence = step.state === "thinking" ? "Waiting for the model…" : thought == null ? "No reply" : "An empty reply";
  const item = element(
    "li",
    `tree-step ${isBusy(step) ? "busy" : stepKind(step)}`,
    ...(parts.length ? parts : [element("p", "tree-thought", silence)]),
    step.in_doubt && element("p", "tree-end", IN_DOUBT),
    step.cut && element("p", "tree-end", CUT),
    end && end !== "answer" ? element("p", "tree-end", endWords(end)[1]) : null,
    costView(step),
    user ? element("div", "tree-user", element("small", "", "The user"), part("", user, textView)) : null,
  );
  item.dataset.step = index;
  return item;
}

function argumentsView(text) {
  const values = parsed(text);
  return values === undefined ? rawView(text) : valueView(values);
}

function answerView(text) {
  const answer = parsed(text)?.final_answer;
  return answer === undefined ? argumentsView(text) : textView(plainText(answer).trim() ? plainText(answer) : "(empty)");
}

function costView(step) {
  const { model_seconds: model, tool_seconds: tool, prompt_tokens: prompt, cached_tokens: cached } = step;
  const facts = joined(
    step.score != null && `score ${step.score.toFixed(2)}`,
    step.simulated && "simulated reply",
    step.irreversible && !step.in_doubt && "cannot be undone",
    model != null && `model ${duration(model)}`,
    tool != null && step.name !== "Finish" && `tool ${duration(tool)}`,
    prompt != null && `${number(prompt)} tokens in${cached ? ` (${number(cached)} cached)` : ""}`,
    prompt != null && `${number(step.completion_tokens)} out`,
  );
  return Boolean(facts) && element("small", "tree-cost", facts);
}
