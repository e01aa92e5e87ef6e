// The OpenAPI document as a page.

import { element } from "./dom.js";
import { request } from "./site.js";

const LIMITS = { minimum: "≥ %", maximum: "≤ %", maxLength: "at most % characters", maxItems: "at most % items" };

const spec = await (await request("openapi.json")).json();
const nameOf = (schema) => schema.$ref?.split("/").at(-1);
const choicesOf = (schema) => (schema.anyOf ?? [schema]).filter((choice) => choice.type !== "null");
const prose = (text) => text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));

function typeOf(schema) {
  const parts = choicesOf(schema).flatMap((choice) => {
    if (choice.$ref) return [Object.assign(element("a", "", nameOf(choice)), { href: `#${nameOf(choice)}` })];
    if (choice.items) return [element("span", "", "list of ", typeOf(choice.items))];
    return (choice.enum ?? ("const" in choice ? [choice.const] : null))?.map((value) => JSON.stringify(value)) ?? [choice.type ?? "any"];
  });
  return element("code", "", ...(parts.length ? parts.flatMap((part) => [" | ", part]).slice(1) : ["null"]));
}

function fieldsView({ properties = {}, required = [] }) {
  const rows = Object.entries(properties).map(([name, field]) => {
    const limits = choicesOf(field).flatMap((choice) =>
      Object.entries(LIMITS).flatMap(([key, words]) => (Math.abs(choice[key]) < 1e9 ? [words.replace("%", choice[key])] : [])),
    );
    const notes = [required.includes(name) && "required", field.description, ...limits].filter(Boolean).join("; ");
    return element("tr", "", element("th", "", element("code", "", name)), element("td", "", typeOf(field)), element("td", "", ...prose(notes)));
  });
  return element("div", "scroll", element("table", "", element("tbody", "", ...rows)));
}

function operationView(path, verb, { summary, description, requestBody, responses }) {
  const body = requestBody?.content["application/json"].schema;
  const replies = Object.entries(responses[200].content ?? {}).map(([type, { schema }]) => (schema?.$ref ? typeOf(schema) : type));
  return element(
    "article",
    "card",
    element("h4", "", element("span", "outcome good", verb.toUpperCase()), " ", element("code", "", path), " ", summary),
    description ? element("p", "lead", ...prose(description)) : null,
    element("small", "", ...(body ? ["Takes ", typeOf(body), ". "] : []), "Gives ", ...replies.flatMap((each) => [" or ", each]).slice(1), "."),
  );
}

const operations = Object.entries(spec.paths).flatMap(([path, verbs]) => Object.entries(verbs).map((each) => [path, ...each]));
const section = (title, cards) => element("section", "", element("h2", "", title), ...cards);
const schemas = Object.entries(spec.components.schemas).map(([name, schema]) => {
  const about = schema.description ? element("p", "lead", ...prose(schema.description)) : null;
  return Object.assign(element("article", "card", element("h4", "", name), about, fieldsView(schema)), { id: name });
});
document.querySelector("main").append(
  ...[...Map.groupBy(operations, ([, , { tags }]) => tags[0])].map(([tag, own]) => section(tag, own.map((each) => operationView(...each)))),
  section("Objects", schemas),
);
