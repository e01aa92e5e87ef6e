// The chat. Each turn is one search, which keeps its explorer; the stage shows the one that is picked.

import { Explorer } from "./explorer.js";
import { button, byId, option, request } from "./site.js";
import { element } from "./tree.js";

// The server takes a body of 1 MiB.
const MAX_HISTORY_BYTES = 800_000;
const STOPS = {
  exhausted: "Every branch was a dead end.",
  committed: "The search could not back up past a call that cannot be undone.",
  seconds: "The search ran out of time.",
};

const blank = byId("stage").firstElementChild;
let turns = [];
let running = null;

function methodName(method) {
  const size = method.match(/\d+$/)[0];
  if (method.startsWith("CoT")) return size === "1" ? "One chain" : `${size} chains`;
  return `${method.includes("woFilter") ? "DFSDT" : "Ranked DFS"}, width ${size}`;
}

async function* lines(reply) {
  let rest = "";
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let piece; !(piece = await reader.read()).done; ) {
    const whole = (rest + piece.value).split("\n");
    rest = whole.pop();
    yield* whole.map((line) => JSON.parse(line));
  }
}

function pick(turn) {
  for (const other of turns) other.reply.ariaPressed = String(other === turn);
  byId("stage").replaceChildren(turn.explorer.view);
}

function newTurn(text) {
  const turn = { text, answer: null, explorer: new Explorer(), reply: button("reply text", () => pick(turn)) };
  turns.push(turn);
  byId("turns").append(element("li", "", element("p", "asked text", text), turn.reply));
  byId("welcome").hidden = true;
  pick(turn);
  return turn;
}

function say(turn, words, tone = "") {
  turn.reply.textContent = words;
  turn.reply.dataset.tone = tone;
  byId("conversation").scrollTop = byId("conversation").scrollHeight;
}

function setRunning(controller) {
  running = controller;
  byId("send").textContent = running ? "Stop" : "Send";
  byId("send").classList.toggle("stop", Boolean(running));
  byId("clear").hidden = Boolean(running) || !turns.length;
}

async function ask(text) {
  const history = turns.filter((turn) => turn.answer !== null).map(({ text, steps, answer }) => ({ text, steps, answer }));
  let unsent = 0;
  for (; new Blob([JSON.stringify(history)]).size > MAX_HISTORY_BYTES; unsent += 1) history.shift();
  const question = { text, method: byId("method").value || null, top_k: byId("top-k").valueAsNumber || null };
  const turn = newTurn(text);
  const search = { title: byId("method").selectedOptions[0]?.text ?? "Search", outcome: "waiting", live: true, steps: [] };
  const started = performance.now();
  let frame = 0;
  const draw = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => turn.explorer.show(search));
  };
  setRunning(new AbortController());
  say(turn, "Waiting for a turn…", "busy");
  draw();
  try {
    const reply = await request("search/stream", { ...question, history }, running.signal);
    for await (const { tools, step, tree, error } of lines(reply)) {
      if (error) throw new Error(error);
      search.seconds = (performance.now() - started) / 1000;
      if (tools) {
        Object.assign(search, { tools, outcome: "searching" });
        say(turn, "Searching…", "busy");
      }
      if (step) search.steps[step.id] = step;
      if (tree) {
        turn.answer = tree.answer;
        turn.steps = tree.steps
          .filter((step) => step.chosen && step.name && step.name !== "Finish")
          .map(({ name, arguments: values, observation }) => ({ name, arguments: values, observation }));
        const dropped = tree.dropped_turns + unsent;
        const unseen = dropped === 1 ? "the oldest turn" : `the ${dropped} oldest turns`;
        if (dropped) turn.reply.after(element("p", "dropped", `The model did not see ${unseen}: the conversation is too long.`));
        Object.assign(search, tree, { tools: search.tools, live: false, outcome: tree.answer === null ? "no answer" : "answered" });
        const why = STOPS[tree.stop] ?? `The search spent its budget of ${tree.stop.replace("_", " ")}.`;
        say(turn, tree.answer ?? `No answer. ${why}`, tree.answer === null ? "quiet" : "");
      }
      draw();
    }
    if (search.live) throw new Error("the connection was lost");
  } catch (error) {
    const stopped = running.signal.aborted;
    const steps = search.steps.filter((step) => step.state === "done");
    Object.assign(search, { steps, live: false, cutShort: true, outcome: stopped ? "stopped" : "failed" });
    say(turn, stopped ? "Stopped." : `Error: ${error.message}`, stopped ? "quiet" : "bad");
    draw();
  }
  setRunning(null);
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  const text = byId("text").value.trim();
  if (running || !text) return;
  byId("text").value = "";
  ask(text);
};
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) byId("ask").requestSubmit();
};
byId("send").onclick = (event) => {
  if (!running) return;
  event.preventDefault();
  running.abort();
};
addEventListener("keydown", (event) => event.key === "Escape" && running?.abort());
byId("clear").onclick = () => {
  turns = [];
  byId("turns").replaceChildren();
  byId("stage").replaceChildren(blank);
  byId("welcome").hidden = false;
  setRunning(null);
  byId("text").focus();
};

try {
  const info = await (await request("info")).json();
  byId("model").textContent = info.model;
  byId("method").append(...info.methods.map((method) => option(method, methodName(method))));
  byId("retrieves").hidden = info.top_k === null;
  Object.assign(byId("top-k"), { value: info.top_k ?? "", max: Math.max(info.limits.top_k, info.top_k) });
  byId("text").maxLength = info.limits.text;
  byId("text").focus();
  const start = (text) => {
    byId("text").focus();
    ask(text);
  };
  byId("examples").append(...info.examples.map((text) => button("plain", () => start(text), text)));
} catch (error) {
  blank.textContent = `Error: ${error.message}`;
}
