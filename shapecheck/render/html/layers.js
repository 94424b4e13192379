// Opens, closes and sorts the table of layers. Sorting orders siblings, so the tree stays a tree.
"use strict";

function readTree(body) {
  const path = [{ children: [] }];
  for (const row of body.rows) {
    const node = { row, toggle: row.querySelector("button"), children: [] };
    path.length = Number(row.dataset.level) + 1;
    path.at(-1).children.push(node);
    path.push(node);
  }
  return path[0].children;
}

function isOpen(button) {
  return button?.getAttribute("aria-expanded") === "true";
}

function showOpenRows(nodes, isHidden = false) {
  for (const { row, toggle, children } of nodes) {
    row.hidden = isHidden;
    showOpenRows(children, isHidden || !isOpen(toggle));
  }
}

// With a sign of 0 every pair ties, which leaves the order of the calls.
function appendSorted(body, nodes, column, sign) {
  const value = (node) => Number(node.row.cells[column].dataset.value ?? 0);
  for (const node of [...nodes].sort((a, b) => sign * (value(a) - value(b)))) {
    body.append(node.row);
    appendSorted(body, node.children, column, sign);
  }
}

function nextOrder(heading) {
  if (!heading.classList.contains("figure")) return "none";
  const cycle = { none: "descending", descending: "ascending", ascending: "none" };
  return cycle[heading.getAttribute("aria-sort") ?? "none"];
}

for (const table of document.querySelectorAll("table.layers")) {
  const body = table.tBodies[0];
  const tree = readTree(body);

  body.addEventListener("click", ({ target }) => {
    const toggle = target.closest("button");
    toggle?.setAttribute("aria-expanded", !isOpen(toggle));
    showOpenRows(tree);
  });

  table.tHead.addEventListener("click", ({ target }) => {
    const heading = target.closest("button")?.closest("th");
    if (!heading) return;
    const order = nextOrder(heading);
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", order);
    appendSorted(body, tree, heading.cellIndex, { descending: -1, none: 0, ascending: 1 }[order]);
  });
}
