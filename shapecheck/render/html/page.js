// What the page does beyond its HTML: the table opens and sorts, and a tensor can be traced.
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

// Siblings are ordered, so the tree stays a tree. Ties keep the order of the calls.
function appendSorted(body, nodes, key) {
  for (const node of [...nodes].sort((a, b) => key(a.row) - key(b.row))) {
    body.append(node.row);
    appendSorted(body, node.children, key);
  }
}

function nextOrder(heading) {
  if (!heading.classList.contains("figure")) return "none";
  const cycle = { none: "descending", descending: "ascending", ascending: "none" };
  return cycle[heading.getAttribute("aria-sort") ?? "none"];
}

function setUpTable(table) {
  const body = table.tBodies[0];
  const tree = readTree(body);
  const byOne = table.parentElement.querySelector("input.by-one");

  function sort() {
    const heading = table.querySelector("th[aria-sort]");
    const sign = { descending: -1, ascending: 1 }[heading?.getAttribute("aria-sort")] ?? 0;
    appendSorted(body, tree, (row) => {
      const { value = 0, one = value } = row.cells[heading?.cellIndex ?? 0].dataset;
      return sign * (byOne?.checked ? one : value);
    });
  }

  body.addEventListener("click", ({ target }) => {
    const isSelecting = !target.closest("button") && !getSelection().isCollapsed;
    const toggle = isSelecting ? null : target.closest("tr")?.querySelector("button");
    toggle?.setAttribute("aria-expanded", !isOpen(toggle));
    showOpenRows(tree);
  });

  table.tHead.addEventListener("click", ({ target }) => {
    const heading = target.closest("button")?.closest("th");
    if (!heading) return;
    const order = nextOrder(heading);
    for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", order);
    sort();
  });
  byOne?.addEventListener("change", sort);
}

function setUpGraph(graph) {
  const tensors = (wires) => wires?.dataset.tensors.split(" ") ?? [];
  const all = [...graph.querySelectorAll(".wires")].map((wires) => [wires, tensors(wires)]);

  // The same tensor is a separate wire inside each module that it passes.
  function trace({ target }) {
    const chosen = target.closest(".wires") ?? graph.querySelector(".wires:focus-within");
    const ids = new Set(tensors(chosen));
    for (const [wires, own] of all) wires.classList.toggle("traced", own.some((id) => ids.has(id)));
  }
  graph.addEventListener("focusin", trace);
  graph.addEventListener("pointerover", trace);

  // A graph that is wider than the screen would open on the blank space beside its first box.
  const first = graph.querySelector(".box").getBoundingClientRect();
  graph.scrollLeft = first.x + first.width / 2 - graph.getBoundingClientRect().x - graph.clientWidth / 2;
}

document.querySelectorAll("table.layers").forEach(setUpTable);
document.querySelectorAll(".flow").forEach(setUpGraph);
