// A turn of the chat is plain data: one search, as the explorer shows it. This file runs it, keeps it, and retells it.

import { ANSWER, isBusy } from "./endings.js";
import { request } from "./site.js";

// The service takes a body of 1 MiB, and these many turns and steps.
const MAX_HISTORY_BYTES = 800_000;
const MAX_TURNS = 1000;
const MAX_STEPS = 200;
const INTERRUPTED = JSON.stringify({ error: "The search ended during this call, which may have taken effect.", response: "" });
export const LEFT = "Stopped, because the page was left or reloaded.";
const LOST = "The connection to the service was lost. It may have stopped.";

export const lastingCalls = (turn) => turn.steps.filter((step) => step.irreversible);
export const isCut = (turn) => turn.steps.some((step) => step.chosen && step.cut && step.code === ANSWER);

// What the model is told of earlier turns. One without an answer counts only if it did what cannot be undone.
function historyOf(turns) {
  const told = turns.filter((turn) => turn.answer != null || lastingCalls(turn).length).map((turn) => {
    const calls = turn.answer == null ? lastingCalls(turn) : turn.steps.filter((step) => step.chosen && step.name && step.name !== "Finish");
    const steps = calls.slice(-MAX_STEPS).map(({ name, arguments: given, observation }) => ({ name, arguments: given, observation: observation ?? INTERRUPTED }));
    return { text: turn.text, steps, answer: turn.answer?.trim() ? turn.answer : "(No answer was given.)" };
  });
  let [first, bytes] = [told.length, 0];
  while (first > 0 && told.length - first < MAX_TURNS && (bytes += new Blob([JSON.stringify(told[first - 1])]).size) <= MAX_HISTORY_BYTES) first -= 1;
  return { history: told.slice(first), unsent: first };
}

async function* lines(reply) {
  let rest = "";
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece; !(piece = await reader.read().catch(() => ({ done: true }))).done; ) {
    const whole = (rest + piece.value).split("\n");
    rest = whole.pop();
    yield* whole.map((line) => JSON.parse(line));
  }
}

// `changed` is called after each piece of news. The turn is no longer `live` when this returns.
export async function runTurn(turn, earlier, choices, signal, changed) {
  const { history, unsent } = historyOf(earlier);
  try {
    const reply = await request("search/stream", { text: turn.text, ...choices, history }, signal);
    for await (const { tools, step, tree, error } of lines(reply)) {
      if (error) throw new Error(`The search failed: ${error}`);
      if (tools) Object.assign(turn, { tools, outcome: "searching" });
      // A reply's later calls may never run, and the next step takes their place.
      if (step?.state === "thinking") turn.steps.length = step.id;
      if (step) turn.steps[step.id] = step;
      if (tree) {
        const { steps, answer, stop, seconds, counts } = tree;
        Object.assign(turn, { steps, answer, stop, seconds, tokens: counts.prompt_tokens + counts.completion_tokens, live: false });
        turn.dropped = tree.dropped_turns + unsent;
        turn.outcome = answer === null ? "no answer" : isCut(turn) ? "cut short" : answer.trim() ? "answered" : "empty answer";
      }
      changed();
    }
    if (turn.live) throw new Error(LOST);
  } catch (error) {
    if (signal.aborted) halt(turn, "stopped", signal.reason === LEFT ? LEFT : "Stopped.");
    else halt(turn, "failed", error.message, error.message === LOST);
  }
}

// Ends a turn whose tree never came. A call that was running stays, and so does the wait for a reply.
// If the page was `cutOff`, the service may have gone one step further than it showed.
function halt(turn, outcome, problem, cutOff = outcome === "stopped") {
  const effects = new Map(turn.tools?.map((tool) => [tool.name, tool.effect]));
  const lasts = (name) => name !== "Finish" && (effects.get(name) ?? "irreversible") === "irreversible";
  const parents = new Set(turn.steps.map((step) => step.parent));
  for (const step of turn.steps) {
    if (step.state === "calling" && lasts(step.name)) Object.assign(step, { irreversible: true, in_doubt: true });
    if (!parents.has(step.id)) step.end ??= step.state === "thinking" && cutOff && [...effects.keys()].some(lasts) ? "unseen" : outcome;
    if (isBusy(step)) step.state = "done";
  }
  Object.assign(turn, { outcome, problem, live: false });
}

// The conversation lasts as long as its tab. Returns false for a turn that the browser has no room for.
export function keepTurn(turn) {
  try {
    sessionStorage[`turn ${turn.number}`] = JSON.stringify(turn);
    return true;
  } catch {
    return false;
  }
}

export function forgetTurn(turn) {
  delete sessionStorage[`turn ${turn.number}`];
}

export function keptTurns() {
  const turns = Object.keys(sessionStorage).filter((key) => key.startsWith("turn ")).map((key) => JSON.parse(sessionStorage[key]));
  for (const turn of turns) if (turn.live) halt(turn, "stopped", LEFT);
  return turns.sort((a, b) => a.number - b.number);
}
