// The viewer's rows. A row is one question, with its attempt in each of the runs that are shown.

// A query that failed has only the user's words, without the system text and the messages before them.
const endsIn = (whole, part) => !part || whole === part || whole.endsWith(`\nuser: ${part}`);

// Runs pair by subset and id, or by id alone if each is one subset. An id that stands for two questions gets two rows.
export function rowsOf(runs) {
  const bySubset = runs.some((run) => new Set(run.queries.map((query) => query.subset)).size > 1);
  const rows = new Map();
  for (const [column, run] of runs.entries()) {
    for (const attempt of run.queries) {
      const text = attempt.query.trim();
      let key = bySubset && attempt.subset ? `${attempt.subset}/${attempt.id}` : attempt.id;
      const known = rows.get(key)?.text;
      if (!endsIn(text, known) && !endsIn(known, text)) key += ` of ${run.name}`;
      if (!rows.has(key)) rows.set(key, { key, id: attempt.id, subset: attempt.subset, text, attempts: runs.map(() => null) });
      rows.get(key).attempts[column] = attempt;
      if (text.length > rows.get(key).text.length) rows.get(key).text = text;
    }
  }
  return [...rows.values()];
}

export function between({ attempts }) {
  if (attempts.includes(null)) return "in one run only";
  if (attempts.some(({ outcome }) => outcome === "failed" || outcome === "missing")) return "no verdict";
  return attempts[0].outcome === attempts[1].outcome ? "same" : "different";
}

// The largest first, going by the larger of a row's attempts. Unknown ones come last.
export function sortedBy(field, rows) {
  const size = ({ attempts }) => Math.max(...attempts.map((attempt) => attempt?.[field] ?? -1));
  return field ? rows.toSorted((a, b) => size(b) - size(a)) : rows;
}
