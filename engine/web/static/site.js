// What every page has: the theme switch, and requests that carry the token.

import { element } from "./tree.js";

export const byId = (id) => document.getElementById(id);

export function button(className, onclick, ...children) {
  return Object.assign(element("button", className, ...children), { type: "button", onclick });
}

export function option(value, text = value) {
  return Object.assign(element("option", "", text), { value });
}

function setTheme(theme) {
  document.documentElement.style.colorScheme = theme;
  const other = theme === "dark" ? "light" : "dark";
  byId("theme").textContent = `${other === "dark" ? "Dark" : "Light"} theme`;
  byId("theme").onclick = () => {
    sessionStorage.theme = other;
    setTheme(other);
  };
}

const dark = matchMedia("(prefers-color-scheme: dark)");
dark.onchange = () => setTheme(sessionStorage.theme ?? (dark.matches ? "dark" : "light"));
dark.onchange();

// Gives a reply of status 200, or throws an Error with the service's words.
export async function request(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if (sessionStorage.token) headers.Authorization = `Bearer ${sessionStorage.token}`;
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body: body && JSON.stringify(body), signal });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    sessionStorage.token = await askForToken(Boolean(sessionStorage.token));
    return request(path, body, signal);
  }
  const problem = await reply.json().catch(() => ({}));
  throw new Error(problem.error ?? `the service replied with status ${reply.status}`);
}

function askForToken(again) {
  const input = Object.assign(element("input"), { type: "password", required: true, pattern: "[ -~]+" });
  const words = again ? "That token was not accepted. Token" : "This service needs a token";
  const form = element("form", "", element("label", "", words, input), element("button", "primary", "Continue"));
  const dialog = element("dialog", "token", form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    form.method = "dialog";
    dialog.onclose = () => {
      dialog.remove();
      resolve(input.value.trim());
    };
  });
}
