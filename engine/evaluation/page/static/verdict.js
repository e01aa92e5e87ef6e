// What a stored attempt came to: what was expected beside what was given, and the reason for its verdict.

import { element } from "./dom.js";
import { ANSWER, CODES, CUT, IN_DOUBT, whyNoAnswer } from "./endings.js";
import { clamped, parsed, rawView, textView, valueView } from "./values.js";

const APART = { failed: "This query failed to run, so it is neither right nor wrong.", missing: "This query has not been run." };

export function verdictView(search, raw) {
  const { outcome, answer, reason, expected = {}, steps } = search;
  const text = (words) => (raw ? rawView(words) : textView(words));
  const entry = (title, view, className = "") => element("div", className, element("dt", "", title), element("dd", "", clamped("", view)));
  const why = reason ? entry(outcome in APART ? "Cause" : "Reason", element("p", "text", reason), "wide") : null;
  if (outcome in APART) {
    const doubts = search.in_doubt?.length ? entry("Possibly done", element("div", "", callsView(search.in_doubt), IN_DOUBT), "wide") : null;
    return element("dl", "verdict apart", entry("No verdict", APART[outcome], "wide"), why, doubts);
  }
  const cut = steps.some((step) => step.chosen && step.cut && step.code === ANSWER) && element("p", "tree-end", CUT);
  const given = answer == null ? element("p", "text", whyNoAnswer(search)) : element("div", "", text(answer), cut);
  const entries = "answer" in expected
    ? [entry(expected.exact ? "Expected answer, exactly" : "Expected answer", element("p", "text", expected.answer)), entry("Given answer", given)]
    : [entry("Given answer", given, "wide")];
  const checks = [];
  if ("state" in expected) checks.push(entry("Expected state", valueView(expected.state)));
  if ("state" in search && (search.state !== null || "state" in expected)) checks.push(entry("Final state", valueView(search.state), "state" in expected ? "" : "wide"));
  if ("setup" in expected) checks.push(entry("The data that the scorer was given", valueView(expected.setup), "wide"));
  const made = steps.filter((step) => step.chosen && step.name && step.name !== "Finish");
  for (const [key, title] of [["calls", "Expected calls"], ["steps", "Reference calls"]]) {
    if (key in expected) checks.push(entry(title, callsView(expected[key])), entry("Calls made", callsView(made)));
  }
  // A right answer needs no second look, so its checks start folded.
  const more = element("details", "wide", element("summary", "", "What was checked"), element("dl", "verdict", ...checks));
  more.open = outcome !== "solved";
  return element("div", "verdicts", element("dl", "verdict", ...entries, why), checks.length > 0 && more);
}

function callsView(calls) {
  const line = ({ name, arguments: given, code }) => {
    const values = typeof given === "string" ? (parsed(given) ?? given) : given;
    const status = CODES.has(code) && element("span", "tree-status", ` ${CODES.get(code)}`);
    return element("li", "", element("b", "", name), status, values != null && Object.keys(values).length > 0 && valueView(values));
  };
  return calls.length ? element("ol", "calls", ...calls.map(line)) : "None";
}
