// Sorting, the metric's menu and the radar's legend. The tables and charts are whole without them.

function sortBy(header) {
  const table = header.closest("table");
  const current = header.getAttribute("aria-sort");
  const first = header.firstElementChild.dataset.first ?? "descending";
  const order = current ? (current === "ascending" ? "descending" : "ascending") : first;
  for (const other of header.parentElement.cells) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", order);
  const value = (row) => row.cells[header.cellIndex].dataset.value;
  const rows = [...table.tBodies[0].rows];
  const known = rows.filter((row) => value(row) !== undefined);
  known.sort((a, b) => (order === "ascending" ? value(a) - value(b) : value(b) - value(a)));
  table.tBodies[0].prepend(...known);
}

for (const sorter of document.querySelectorAll(".sortable thead button")) {
  sorter.addEventListener("click", () => sortBy(sorter.parentElement));
}

document.getElementById("metric")?.addEventListener("change", ({ target }) => {
  document.querySelectorAll("#subsets .view").forEach((view, index) => {
    view.hidden = index !== target.selectedIndex;
  });
});

for (const radar of document.querySelectorAll(".radar")) {
  radar.addEventListener("change", ({ target }) => {
    radar.querySelector(`.shape[data-run="${target.value}"]`).classList.toggle("off", !target.checked);
  });
}
