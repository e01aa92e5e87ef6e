// What the chat shows before the first question: the tools, and questions to try.

import { button, byId, counted, element } from "./dom.js";
import { signature } from "./explorer.js";
import { clamped } from "./values.js";

const SAMPLES = 4;
const BLANK = "…";
const EFFECTS = { read: ["only reads", "good"], write: ["can be undone", "busy"], irreversible: ["cannot be undone", ""] };

// A request made from a tool's own words. A value that its schema does not suggest is left for the user.
function starter({ name, description, parameters: { properties = {}, required = [] } }) {
  const purpose = description.trim().split(/\n|(?<=[.!?])\s/)[0].replace(/[.!?]$/, "") || `Use ${name}`;
  const values = required.map((key) => {
    const { examples, enum: choices } = properties[key] ?? {};
    const value = examples?.[0] ?? choices?.[0] ?? BLANK;
    return `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`;
  });
  return values.length ? `${purpose} (${values.join(", ")})` : `${purpose}.`;
}

function fillIn(text) {
  const [box, blank] = [byId("text"), text.indexOf(BLANK)];
  box.value = text;
  box.focus();
  if (blank >= 0) box.setSelectionRange(blank, blank + 1);
}

export function showSamples(examples, tools, ask) {
  const given = examples.map((text) => button("plain", () => ask(text), text));
  const made = tools.slice(0, Math.max(SAMPLES - given.length, 0)).map(starter).map((text) => button("plain", () => fillIn(text), text));
  byId("examples").replaceChildren(...(given.length + made.length ? [element("h3", "", "Try asking"), ...given, ...made] : []));
}

export function catalogView({ tools, total }, retrieves) {
  const cards = tools.map((tool) => {
    const [words, tone] = EFFECTS[tool.effect];
    const head = element("p", "", element("code", "", signature(tool)), element("span", `outcome ${tone}`, words));
    return element("li", "", head, clamped("", element("p", "text", tool.description)));
  });
  const lead = [
    total ? (retrieves ? "Each question gets those that fit it best." : "Each question gets all of them.") : "The model answers from what it knows.",
    total > tools.length && `These are the first ${tools.length}.`,
    "The search tree grows here once you ask.",
  ];
  const title = element("h2", "", `The agent has ${total ? counted(total, "tool") : "no tools"}`);
  return Object.assign(element("section", "card catalog", title, element("p", "lead", lead.filter(Boolean).join(" ")), element("ul", "", ...cards)), { tabIndex: 0 });
}
