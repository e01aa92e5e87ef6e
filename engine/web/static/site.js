// What every served page has: the theme switch, and requests that carry the token.

import { byId, element } from "./dom.js";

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

// Gives a reply of status 200, or throws an Error whose message is for the user.
export async function request(path, body, signal) {
  const { token } = sessionStorage;
  const headers = { "Content-Type": "application/json" };
  // A header holds only bytes, whatever was typed.
  if (token) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(token))}`;
  // The service refuses half a surrogate pair, which a model may have written.
  const text = body && JSON.stringify(body, (_, value) => (typeof value === "string" ? value.toWellFormed() : value));
  const reply = await fetch(path, { method: body ? "POST" : "GET", headers, body: text, signal }).catch(() => {
    throw new Error("The service cannot be reached. It may have stopped, or the network may be down.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) {
    if (token === sessionStorage.token) await (asking ??= askForToken(Boolean(token)));
    return request(path, body, signal);
  }
  const { error } = await reply.json().catch(() => ({}));
  throw new Error(error ? `The service refused the request: ${error}` : `The service replied with status ${reply.status}.`);
}

export const getJson = async (path) => (await request(path)).json();

// Requests that are refused together share one dialog.
let asking = null;

function askForToken(again) {
  const input = Object.assign(element("input"), { type: "password", required: true, maxLength: 4096 });
  const words = again ? "That token was not accepted. Token" : "This service needs a token";
  const form = element("form", "", element("label", "", words, input), element("button", "primary", "Continue"));
  const dialog = element("dialog", "token", form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    form.method = "dialog";
    dialog.onclose = () => {
      dialog.remove();
      sessionStorage.token = input.value.replace(/\p{Cc}/gu, "").trim();
      asking = null;
      resolve();
    };
  });
}
