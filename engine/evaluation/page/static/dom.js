// Elements and numbers, for every page. Text is only ever set as text.
// The report joins the files of this folder into one script, so their top-level names must differ.

export const byId = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children.filter((child) => child != null && child !== false));
  return made;
}

export function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick });
}

export function tableView(titles, rows) {
  const line = (tag, cells) => element("tr", "", ...cells.map((cell) => element(tag, "", cell)));
  const body = element("tbody", "", ...rows.map((cells) => line("td", cells)));
  return element("div", "scroll", element("table", "", titles && element("thead", "", line("th", titles)), body));
}

// Without words, the element is hidden.
export function tell(view, words) {
  if (view.textContent !== (words || "")) view.textContent = words || "";
  view.hidden = !words;
}

export const number = (value) => value?.toLocaleString("en", value < 100 ? { maximumSignificantDigits: 3 } : { maximumFractionDigits: 0 }) ?? "–";
export const counted = (count, noun, plural = `${noun}s`) => `${number(count)} ${count === 1 ? noun : plural}`;
export const duration = (seconds) => (seconds == null ? "–" : seconds < 1 ? `${Math.round(seconds * 1000)} ms` : `${seconds.toFixed(1)} s`);
export const joined = (...parts) => parts.filter(Boolean).join(" · ");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
