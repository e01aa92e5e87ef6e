// The Markdown that models write, as elements. HTML stays text, an image becomes a link, and a link must be http(s).

import { element, tableView } from "./dom.js";

const MAX_NESTING = 8;
// Every span is bounded, so the time stays linear. Underscores mark nothing, since names of tools hold them.
const SPAN = /`([^`\n]{1,500})`|\*\*(\S[^\n]{0,500}?)\*\*|(?<![\w*])\*([^\s*](?:[^*\n]{0,300}[^\s*])?)\*(?![\w*])|(!?)\[([^[\]\n]{0,300})\]\((https?:\/\/[^\s()]{1,2000})\)/g;
const FENCE = /^ {0,8}```[\w+#-]{0,20} *$/;
const HEADING = /^#{1,6} +(.*)/s;
const QUOTE = /^> ?/;
const ITEM = /^( {0,3})(?:[-*+]|(\d{1,9})[.)]) +/;
const RULE = /^(?:-{3,}|\*{3,})\s*$/;

export function markdownView(text) {
  return element("div", "markdown", ...blocksOf(text.split(/\r?\n/), 0));
}

function spansOf(text) {
  const parts = [];
  let end = 0;
  for (const found of text.matchAll(SPAN)) {
    const [whole, code, bold, italic, image, label, href] = found;
    const view = code ? element("code", "", code) : bold ? element("b", "", spansOf(bold)) : italic ? element("i", "", italic) : null;
    parts.push(text.slice(end, found.index), view ?? linkView(image ? `Image: ${label || href}` : label || href, href));
    end = found.index + whole.length;
  }
  return element("span", "", ...parts, text.slice(end));
}

function linkView(label, href) {
  return Object.assign(element("a", "", label), { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

const cellsOf = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/).map((cell) => cell.trim().replaceAll("\\|", "|"));
const isDivider = (line = "") => line.includes("|") && cellsOf(line).every((cell) => /^:?-+:?$/.test(cell));

function blocksOf(lines, depth) {
  if (depth > MAX_NESTING) return [element("p", "", lines.join("\n"))];
  const blocks = [];
  let at = 0;
  const take = (fits) => {
    const start = at;
    while (at < lines.length && fits(lines[at])) at += 1;
    return lines.slice(start, at);
  };
  const startsTable = () => lines[at].includes("|") && isDivider(lines[at + 1]);
  const isProse = (line) => line.trim() && ![FENCE, HEADING, QUOTE, ITEM, RULE].some((mark) => mark.test(line)) && !startsTable();

  function list() {
    const first = ITEM.exec(lines[at])[2];
    const view = first ? Object.assign(element("ol"), { start: first }) : element("ul");
    for (let mark; (mark = ITEM.exec(lines[at] ?? "")) && !mark[2] === !first; ) {
      const head = lines[at++].slice(mark[0].length);
      const rest = take((line) => !line.trim() || line.search(/\S/) > mark[1].length);
      const below = rest.map((line) => line.slice(Math.min(Math.max(line.search(/\S/), 0), mark[0].length)));
      const item = element("li", "", ...blocksOf([head, ...below], depth + 1));
      if (first) item.value = mark[2];
      view.append(item);
    }
    return view;
  }

  function block(line) {
    if (isProse(line)) return element("p", "", spansOf(take(isProse).join("\n")));
    if (QUOTE.test(line)) return element("blockquote", "", ...blocksOf(take((each) => QUOTE.test(each)).map((each) => each.replace(QUOTE, "")), depth + 1));
    if (ITEM.test(line)) return list();
    at += 1;
    if (RULE.test(line)) return element("hr");
    if (HEADING.test(line)) return element("p", "title", spansOf(HEADING.exec(line)[1]));
    const fenced = FENCE.test(line);
    const body = take((each) => (fenced ? each.trim() !== "```" : each.includes("|")));
    if (!fenced) return tableView(cellsOf(line).map(spansOf), body.slice(1).map((row) => cellsOf(row).map(spansOf)));
    at += 1;
    return element("pre", "", body.join("\n"));
  }

  for (take((line) => !line.trim()); at < lines.length; take((line) => !line.trim())) blocks.push(block(lines[at]));
  return blocks;
}
