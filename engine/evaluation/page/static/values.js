// What a model or a tool wrote, made readable: JSON as fields and tables, and prose as Markdown. Nothing is left out.

import { button, element, tableView } from "./dom.js";
import { markdownView } from "./markdown.js";

// Past these limits, a value is shown whole as plain text.
const MAX_FORMATTED = 100_000;
const MAX_DEPTH = 8;
const MAX_ITEMS = 10_000;
const MAX_COLUMNS = 12;

// A number as it was written, since a long id does not fit a float.
class Digits {
  constructor(text) {
    this.text = text;
  }

  toJSON() {
    return JSON.rawJSON?.(this.text) ?? Number(this.text);
  }
}

const isRecord = (value) => value !== null && typeof value === "object" && !Array.isArray(value) && !(value instanceof Digits);
const isNested = (value) => (Array.isArray(value) || isRecord(value)) && Object.keys(value).length > 0;
export const plainText = (value) => (typeof value === "string" ? value : value instanceof Digits ? value.text : JSON.stringify(value));
export const rawView = (text) => element("pre", "", text);

// The object or list that a text spells, or undefined.
export function parsed(text) {
  if (!/^\s*[[{]/.test(text) || text.length > MAX_FORMATTED) return undefined;
  try {
    return JSON.parse(text, (_, value, context) => (typeof value === "number" ? new Digits(context?.source ?? String(value)) : value));
  } catch {
    return undefined;
  }
}

export function textView(text) {
  const value = parsed(text);
  if (value !== undefined) return valueView(value);
  return text.length > MAX_FORMATTED || /^\s*(\{|\[\s*[[{"'])/.test(text) ? rawView(text) : markdownView(text);
}

// A tool's result, without the envelope of `error` and `response` that it is stored in.
export function resultView(text) {
  const value = parsed(text);
  if (!isRecord(value) || Object.keys(value).join() !== "error,response") return textView(text);
  const parts = [value.error, value.response].filter((part) => part !== "");
  return element("div", "", ...(parts.length ? parts : ["(empty)"]).map((part) => (typeof part === "string" ? textView(part) : valueView(part))));
}

export function valueView(value, depth = 0) {
  if (!isNested(value) || depth > MAX_DEPTH || Object.keys(value).length > MAX_ITEMS) {
    return element("span", typeof value === "string" ? "string" : "literal", value === "" ? '""' : plainText(value));
  }
  const inner = (each) => (each === undefined ? "" : valueView(each, depth + 1));
  if (isRecord(value)) {
    const fields = Object.entries(value).map(([name, each]) => element("div", isNested(each) ? "nested" : "", element("dt", "", name), element("dd", "", inner(each))));
    return element("dl", "fields", ...fields);
  }
  const titles = value.every(isRecord) ? [...new Set(value.flatMap(Object.keys))] : [];
  if (value.length > 1 && titles.length && titles.length <= MAX_COLUMNS) {
    return tableView(titles, value.map((row) => titles.map((title) => inner(Object.hasOwn(row, title) ? row[title] : undefined))));
  }
  if (value.every((row) => Array.isArray(row) && row.length && row.length <= MAX_COLUMNS)) return tableView(null, value.map((row) => row.map(inner)));
  return element("ul", value.some(isNested) ? "items" : "items short", ...value.map((each) => element("li", "", inner(each))));
}

function moreButton(view) {
  const more = button("more", () => {
    more.ariaExpanded = view.classList.toggle("whole");
    more.textContent = view.matches(".whole") ? "Show less" : "Show all";
    if (!view.matches(".whole")) view.scrollIntoView({ block: "nearest" });
  }, "Show all");
  return Object.assign(more, { ariaExpanded: false });
}

const heights = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    const view = target.closest(".clamp");
    const limit = parseFloat(getComputedStyle(view).getPropertyValue("--tall"));
    if (view.classList.toggle("tall", contentRect.height > limit) && view.children.length === 1) view.append(moreButton(view));
  }
});

// Whatever is taller than its `--tall` shows its start, and a button for the rest.
export function clamped(className, content) {
  const inner = element("div", "", content);
  heights.observe(inner);
  return element("div", `clamp ${className}`, element("div", "window", inner));
}
