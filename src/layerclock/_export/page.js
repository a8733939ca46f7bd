"use strict";

const filter = document.getElementById("filter");
const trees = [...document.querySelectorAll("table")].map(treeOf);

// The rows come parents first.
function treeOf(table) {
  const root = { children: [] };
  const ancestors = [root];
  for (const row of table.tBodies[0].rows) {
    const node = { row, toggle: row.querySelector("[aria-expanded]"), children: [] };
    ancestors.length = Number(row.dataset.level) + 1;
    ancestors.at(-1).children.push(node);
    ancestors.push(node);
    node.toggle?.addEventListener("click", () => {
      node.toggle.setAttribute("aria-expanded", !isOpen(node));
      show(root);
    });
  }
  const headings = [...table.tHead.querySelectorAll("th")];
  for (const heading of headings) {
    heading.addEventListener("click", () => sortBy(heading, headings, root));
  }
  return root;
}

function isOpen(node) {
  return node.toggle.getAttribute("aria-expanded") === "true";
}

// Shows the rows that match, with their parents. Returns whether there are any.
function show(parent, visible = true) {
  const wanted = filter.value.trim().toLowerCase();
  let any = false;
  for (const node of parent.children) {
    const below = show(node, visible && (wanted !== "" || !node.toggle || isOpen(node)));
    const words = `${node.row.dataset.path} ${node.row.dataset.words}`.toLowerCase();
    const matches = below || words.includes(wanted);
    node.row.hidden = !(visible && matches);
    any ||= matches;
  }
  return any;
}

// Sorts siblings, so that the tree stays a tree. With no order, as they ran.
function arrange(parent, order) {
  for (const node of order ? [...parent.children].sort(order) : parent.children) {
    node.row.parentElement.append(node.row);
    arrange(node, order);
  }
}

function sortBy(heading, headings, root) {
  const isText = heading.classList.contains("text");
  const turns = isText ? ["ascending", "descending"] : ["descending", "ascending"];
  const next = turns[turns.indexOf(heading.getAttribute("aria-sort")) + 1];
  for (const each of headings) each.removeAttribute("aria-sort");
  if (next) heading.setAttribute("aria-sort", next);
  const up = (...nodes) => {
    const [a, b] = nodes.map((node) => node.row.cells[heading.cellIndex]);
    if (!isText) return a.dataset.value - b.dataset.value;
    return a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
  };
  arrange(root, { ascending: up, descending: (a, b) => up(b, a) }[next]);
}

const showAll = () => trees.forEach((root) => show(root));
filter.addEventListener("input", showAll);
showAll();

document.getElementById("zoom")?.addEventListener("input", (event) => {
  const timeline = document.getElementById("timeline");
  const view = timeline.parentElement;
  const centre = (view.scrollLeft + view.clientWidth / 2) / view.scrollWidth;
  timeline.style.width = `${100 * 2 ** event.target.value}%`;
  view.scrollLeft = centre * view.scrollWidth - view.clientWidth / 2;
});
