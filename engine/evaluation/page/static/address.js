// A page's state lives in its address after the #, so Back, a reload and a saved link all lead to the same view.

export class Address {
  #changed;
  #lastKind;
  #unknown = {};

  constructor(changed) {
    this.#changed = changed;
    addEventListener("popstate", () => {
      [this.#lastKind, this.#unknown] = [undefined, {}];
      changed();
    });
  }

  get state() {
    return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  }

  // An empty value takes its name out. Changes in a row of one `kind`, such as typing, are one step for Back.
  go(changes, kind) {
    this.#write(kind && kind === this.#lastKind ? "replaceState" : "pushState", { ...this.#unknown, ...changes });
    [this.#lastKind, this.#unknown] = [kind, {}];
    this.#changed();
  }

  // Writes down what the page chose by itself.
  settle(changes) {
    this.#write("replaceState", changes);
  }

  // A value that the page does not have stays in the address until the user moves on.
  markUnknown(name) {
    this.#unknown[name] = "";
  }

  #write(how, changes) {
    const fields = Object.entries({ ...this.state, ...changes }).filter(([, value]) => value);
    const next = Object.assign(new URL(location.href), { hash: new URLSearchParams(fields) });
    if (next.href !== location.href) history[how](null, "", next);
  }
}

// Sets each field of `filters` from the address. Returns a sentence for each value that its menu lacks.
export function fillFilters(filters, address) {
  return [...filters.querySelectorAll("[name]")].flatMap((field) => {
    const wanted = address.state[field.name] ?? "";
    if (field.value !== wanted) field.value = wanted;
    if (field.value === wanted) return [];
    field.value = "";
    address.markUnknown(field.name);
    return [`Nothing here has “${wanted}” as its ${field.name}, so that choice is left out.`];
  });
}

export function followFilters(filters, address, changes = {}) {
  filters.addEventListener("input", ({ target }) => {
    address.go({ ...changes, [target.name]: target.value }, target.type === "search" && "typing");
  });
}

export function matcher(words = "") {
  const terms = words.toLowerCase().split(/\s+/).filter(Boolean);
  return (...texts) => terms.every((term) => texts.some((text) => text.toLowerCase().includes(term)));
}
