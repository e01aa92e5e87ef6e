// The chat. Each turn is one search, and the stage shows the tree of the turn that is picked.

import { button, byId, counted, duration, element, joined, number, tell } from "./dom.js";
import { CUT, whyNoAnswer } from "./endings.js";
import { Explorer } from "./explorer.js";
import { getJson } from "./site.js";
import { LEFT, forgetTurn, isCut, keepTurn, keptTurns, lastingCalls, runTurn } from "./turns.js";
import { clamped, textView } from "./values.js";
import { catalogView, showSamples } from "./welcome.js";

const turns = keptTurns();
// For each turn, its item in the list and, once it has been picked, its explorer.
const items = new WeakMap();
const explorers = new WeakMap();
let catalog = "";
let maxText = Infinity;
let picked = null;
let running = null;

function methodName(method) {
  const size = method.match(/\d+$/)?.[0];
  if (method.startsWith("CoT@")) return size === "1" ? "One chain" : `${size} chains`;
  return method.startsWith("DFS") ? `${method.includes("woFilter") ? "DFSDT" : "Ranked DFS"}, width ${size}` : method;
}

function pick(turn) {
  picked = turn;
  for (const each of turns) items.get(each).querySelector(".show-tree")?.setAttribute("aria-pressed", each === turn);
  if (turn && !explorers.has(turn)) explorers.set(turn, new Explorer(turn));
  byId("stage").replaceChildren(turn ? explorers.get(turn).view : catalog);
}

// On a phone, the stage is below the conversation.
function reveal(turn) {
  pick(turn);
  byId("stage").scrollIntoView({ block: "nearest" });
}

function showButton(turn, label) {
  return Object.assign(button("plain show-tree", () => reveal(turn), label), { title: "Show this search", ariaPressed: turn === picked });
}

// The second click of a double click lands on whatever the first one has put there.
const once = (action) => (event) => event.detail > 1 || action();

function progress({ outcome, steps }) {
  const cause = steps.at(-1)?.retry;
  if (cause) return `A request failed, and is being tried again: ${cause}`;
  if (outcome === "waiting") return "Waiting for the service…";
  const call = steps.find((step) => step.state === "calling");
  return call ? `Calling ${call.name}…` : "Waiting for the model…";
}

function replyParts(turn) {
  const remark = (words) => element("p", "remark", words);
  const answered = Boolean(turn.answer?.trim());
  const reply = answered ? clamped("reply", textView(turn.answer)) : element("p", `reply text ${turn.outcome === "failed" ? "bad" : "quiet"}`, turn.problem ?? whyNoAnswer(turn));
  const lasting = lastingCalls(turn).filter((step) => step.in_doubt || turn.outcome !== "answered");
  const names = (doubt) => [...new Set(lasting.filter((step) => step.in_doubt === doubt).map((step) => step.name))].join(", ");
  const show = showButton(turn, joined(counted(turn.steps.length, "step"), duration(turn.seconds)));
  return [
    reply,
    isCut(turn) && remark(CUT),
    names(false) && remark(`Called before the end: ${names(false)}. That cannot be undone.`),
    names(true) && remark(`Possibly done: ${names(true)}. It cannot be undone, so check before you ask again.`),
    turn.dropped && remark(`The model did not see ${turn.dropped === 1 ? "the oldest turn" : `the ${turn.dropped} oldest turns`}: the conversation is too long.`),
    !keepTurn(turn) && remark("The browser has no room to keep this turn, so a reload would lose it."),
    element("div", "actions", show, turn.outcome !== "answered" && button("plain retry", once(() => retry(turn)), "Retry")),
  ].filter(Boolean);
}

function drawTurn(turn, ...parts) {
  if (!items.has(turn)) items.set(turn, byId("turns").appendChild(element("li")));
  items.get(turn).replaceChildren(clamped("asked", element("p", "text", turn.text)), ...parts);
  byId("conversation").scrollTop = items.get(turn).offsetTop;
}

function drawControls() {
  byId("welcome").hidden = turns.length > 0;
  byId("clear").hidden = byId("show-tools").hidden = !turns.length;
  for (const each of document.querySelectorAll("#send, #clear, .retry")) each.ariaDisabled = Boolean(running);
}

function forget(turn) {
  turns.splice(turns.indexOf(turn), 1);
  items.get(turn).remove();
  forgetTurn(turn);
}

// A turn that did what cannot be undone stays, so that the model hears of it. The same seed would give the same tree.
function retry(turn) {
  if (running) return;
  if (turn.answer == null && !lastingCalls(turn).length) forget(turn);
  ask(turn.text, turn.stop ? Math.floor(Math.random() * 2 ** 31) : null);
}

async function ask(text, seed = null) {
  if (running) return;
  running = new AbortController();
  const [earlier, started] = [[...turns], performance.now()];
  const title = byId("method").selectedOptions[0]?.text ?? "Search";
  const turn = { number: (turns.at(-1)?.number ?? 0) + 1, text, title, outcome: "waiting", live: true, steps: [], seconds: 0 };
  const status = element("p", "reply text quiet", progress(turn));
  const clock = Object.assign(element("span", "", duration(0)), { role: "timer", ariaLive: "off" });
  turns.push(turn);
  drawTurn(turn, status, element("div", "actions", button("plain", once(() => running.abort()), "Stop"), showButton(turn, clock)));
  pick(turn);
  drawControls();
  byId("text").focus({ preventScroll: true });

  const ticking = setInterval(() => {
    turn.seconds = (performance.now() - started) / 1000;
    clock.textContent = duration(turn.seconds);
    explorers.get(turn).tick(turn.seconds);
  }, 100);
  onbeforeunload = () => running.abort(LEFT);
  onpagehide = () => keepTurn(turn);
  keepTurn(turn);
  let frame = 0;
  // The service's own top-k may be more than a request can ask for.
  const { value, defaultValue } = byId("top-k");
  const choices = { method: byId("method").value || null, top_k: (value !== defaultValue && Number(value)) || null, seed };
  await runTurn(turn, earlier, choices, running.signal, () => {
    tell(status, progress(turn));
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => explorers.get(turn).show(turn));
  });
  clearInterval(ticking);
  cancelAnimationFrame(frame);
  running = onbeforeunload = onpagehide = null;
  if (items.get(turn).contains(document.activeElement)) byId("text").focus({ preventScroll: true });
  explorers.get(turn).show(turn);
  drawTurn(turn, ...replyParts(turn));
  drawControls();
}

async function introduce() {
  try {
    const [info, offered] = await Promise.all([getJson("info"), getJson("tools")]);
    byId("model").textContent = info.model;
    byId("method").replaceChildren(...info.methods.map((method) => new Option(methodName(method), method)));
    byId("retrieves").hidden = info.top_k === null;
    Object.assign(byId("top-k"), { defaultValue: info.top_k ?? "", max: Math.max(info.limits.top_k, info.top_k) });
    maxText = info.limits.text;
    catalog = catalogView(offered, info.top_k !== null);
    showSamples(info.examples, offered.tools, ask);
    byId("text").focus({ preventScroll: true });
  } catch (error) {
    catalog = element("p", "card blank", error.message, button("plain", introduce, "Retry"));
  }
  if (!picked) pick(null);
}

byId("ask").onsubmit = (event) => {
  event.preventDefault();
  const text = byId("text").value.trim();
  tell(byId("too-long"), text.length > maxText && `This has ${number(text.length)} characters, and the service takes ${number(maxText)}.`);
  if (running || !text || text.length > maxText) return;
  byId("text").value = sessionStorage.draft = "";
  ask(text);
};
byId("text").value = sessionStorage.draft ?? "";
byId("text").oninput = () => (sessionStorage.draft = byId("text").value);
byId("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("ask").requestSubmit();
};
addEventListener("keydown", (event) => event.key === "Escape" && !event.isComposing && running?.abort());
byId("show-tools").onclick = () => reveal(null);
byId("clear").onclick = () => {
  if (running) return;
  [...turns].forEach(forget);
  pick(null);
  drawControls();
  byId("text").focus();
};

for (const turn of turns) drawTurn(turn, ...replyParts(turn));
pick(turns.at(-1));
drawControls();
introduce();
