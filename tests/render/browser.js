// Helpers for the tests in test_browser.py. Each takes the document of one page.

const all = (root, selector) => [...root.querySelectorAll(selector)];
const rect = (element) => element.getBoundingClientRect();
const middle = (element) => rect(element).x + rect(element).width / 2;
const visibleRows = (page) => all(page, "tbody tr").filter((row) => row.offsetHeight);
const rowNames = (page) => visibleRows(page).map((row) => row.querySelector("b").textContent);

// Where a piece of wire starts and ends on the screen.
function ends(piece) {
  const { left, right, top, bottom } = rect(piece);
  if (piece.matches(".wire")) return { x: middle(piece), top, toX: middle(piece), bottom };
  const goesRight = piece.firstChild.getAttribute("d").startsWith("M0");
  return { x: goesRight ? left : right, top, toX: goesRight ? right : left, bottom };
}

// The boxes that a wire joins, found as an eye would: by following what is drawn.
function follow(wires) {
  const near = (a, b) => Math.abs(a - b) < 1.5;
  const slots = all(wires.parentElement, ":scope > .slot");
  const [first, ...others] = all(wires, ".wire, .bend").map(ends);
  const sender = slots.find(
    (slot) => near(middle(slot), first.x) && rect(slot).top <= first.top && first.top <= rect(slot).bottom,
  );
  const reached = new Set([first]);
  for (const piece of reached) {
    for (const next of others) {
      if (near(next.x, piece.toX) && near(next.top, piece.bottom)) reached.add(next);
    }
  }
  const arrivesAt = (slot) => (piece) => near(piece.toX, middle(slot)) && near(piece.bottom, rect(slot).top);
  return { sender, readers: slots.filter((slot) => [...reached].some(arrivesAt(slot))) };
}

function path(slot) {
  const name = slot.querySelector("b").textContent;
  const outer = slot.parentElement.closest(".slot");
  return outer ? `${path(outer)}.${name}` : name;
}

// [maker, reader] for every pair of innermost boxes that a tensor joins, across modules.
function edges(page) {
  for (const box of all(page, "details.box")) box.open = true;
  const [makers, found] = [new Map(), []];
  const isInnermost = (slot) => slot.firstChild.matches("div.box");
  for (const wires of all(page, ".wires")) {
    const { sender, readers } = follow(wires);
    const tensor = wires.dataset.tensors;
    if (isInnermost(sender)) makers.set(tensor, path(sender));
    found.push(...readers.filter(isInnermost).map((reader) => [tensor, path(reader)]));
  }
  return found.map(([tensor, reader]) => [makers.get(tensor), reader]);
}

// What is wrong with the page at its width.
function flaws(page) {
  const width = page.documentElement.clientWidth;
  const isCut = (element) => rect(element).left < 0 || rect(element).right > width;
  const found = page.documentElement.scrollWidth > width ? ["the page scrolls sideways"] : [];
  const panel = rect(page.querySelector(".table"));
  for (const cell of visibleRows(page).flatMap((row) => all(row, "td:not(:empty)"))) {
    const spills = cell.scrollWidth > cell.clientWidth + 1 || rect(cell).right > panel.right + 1;
    if (!cell.offsetWidth || spills) found.push(`cut off: ${cell.textContent}`);
  }
  const labels = all(page, ".chart small");
  labels.forEach((label, at) => {
    const overlaps = at && rect(labels[at - 1]).right > rect(label).left + 1;
    if (overlaps || label.scrollWidth > label.clientWidth + 1) found.push(`overlap: ${label.textContent}`);
  });
  if (isCut(page.querySelector(".flow .box"))) found.push("the graph opens on blank space");
  return found;
}
