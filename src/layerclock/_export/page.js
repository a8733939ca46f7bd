"use strict";

const table = document.getElementById("layers");
const filter = document.getElementById("filter");
const headings = [...table.tHead.querySelectorAll("th")];

// The rows come parents first.
const root = { children: [] };
const ancestors = [root];
for (const row of table.tBodies[0].rows) {
  const node = { row, toggle: row.querySelector("[aria-expanded]"), children: [] };
  ancestors.length = Number(row.dataset.level) + 1;
  ancestors.at(-1).children.push(node);
  ancestors.push(node);
  node.toggle?.addEventListener("click", () => {
    node.toggle.setAttribute("aria-expanded", !isOpen(node));
    show();
  });
}

function isOpen(node) {
  return node.toggle.getAttribute("aria-expanded") === "true";
}

// Shows the rows that match, with their parents. Returns whether there are any.
function show(parent = root, visible = true) {
  const wanted = filter.value.trim().toLowerCase();
  let any = false;
  for (const node of parent.children) {
    const below = show(node, visible && (wanted !== "" || !node.toggle || isOpen(node)));
    const words = `${node.row.dataset.path} ${node.row.cells[1].textContent}`.toLowerCase();
    const matches = below || words.includes(wanted);
    node.row.hidden = !(visible && matches);
    any ||= matches;
  }
  return any;
}

// Sorts siblings, so that the tree stays a tree. With no order, as they ran.
function arrange(parent, order) {
  for (const node of order ? [...parent.children].sort(order) : parent.children) {
    table.tBodies[0].append(node.row);
    arrange(node, order);
  }
}

function ascending(column) {
  return (...nodes) => {
    const [a, b] = nodes.map((node) => node.row.cells[column]);
    if ("value" in a.dataset) return a.dataset.value - b.dataset.value;
    return a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  };
}

headings.forEach((heading, column) => {
  const turns = column < 3 ? ["ascending", "descending"] : ["descending", "ascending"];
  heading.addEventListener("click", () => {
    const next = turns[turns.indexOf(heading.getAttribute("aria-sort")) + 1];
    for (const each of headings) each.removeAttribute("aria-sort");
    if (next) heading.setAttribute("aria-sort", next);
    const up = ascending(column);
    arrange(root, { ascending: up, descending: (a, b) => up(b, a) }[next]);
  });
});

filter.addEventListener("input", () => show());
show();

document.getElementById("zoom")?.addEventListener("input", (event) => {
  const timeline = document.getElementById("timeline");
  const view = timeline.parentElement;
  const centre = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
  timeline.style.width = `${100 * 2 ** event.target.value}%`;
  view.scrollLeft = centre * view.scrollWidth - view.clientWidth / 2;
});
