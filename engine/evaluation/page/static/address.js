// A page's state lives in its address after the #, so Back, a reload and a saved link all lead to the same view.

export class Address {
  #changed;
  #lastKind;

  constructor(changed) {
    this.#changed = changed;
    addEventListener("popstate", () => {
      this.#lastKind = undefined;
      changed();
    });
  }

  get state() {
    return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
  }

  // An empty value takes its name out. Changes in a row of one `kind`, such as typing, are one step for Back.
  go(changes, kind) {
    const before = location.href;
    const replace = kind && kind === this.#lastKind;
    const next = this.#with(changes);
    if (next.href !== before) history[replace ? "replaceState" : "pushState"](null, "", next);
    this.#lastKind = kind;
    this.#changed();
  }

  // Writes down what the page chose by itself.
  settle(changes) {
    history.replaceState(null, "", this.#with(changes));
  }

  #with(changes) {
    const fields = Object.entries({ ...this.state, ...changes }).filter(([, value]) => value);
    return Object.assign(new URL(location.href), { hash: new URLSearchParams(fields) });
  }
}

// Sets each field of `filters` from the state. Returns a sentence for each value that its menu lacks.
export function fillFilters(filters, state) {
  return [...filters.querySelectorAll("[name]")].flatMap((field) => {
    const wanted = state[field.name] ?? "";
    if (field.value !== wanted) field.value = wanted;
    if (field.value === wanted) return [];
    field.value = "";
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
