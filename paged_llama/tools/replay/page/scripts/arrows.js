// The arrows from the block table's entries to their physical blocks.

/** How far down the window a row's middle is, or null if its box does not show it. */
function visibleMiddle(row, box) {
  if (row.hidden) return null;
  const { top, height } = row.getBoundingClientRect();
  const middle = top + height / 2;
  const shown = box.getBoundingClientRect();
  return middle >= shown.top && middle <= shown.bottom ? middle : null;
}

function arrow(from, to, width) {
  const tip = width - 1;
  const curve = `M0 ${from} C${width / 2} ${from} ${width / 2 - 6} ${to} ${tip - 6} ${to}`;
  const head = `H${tip} m-6 -4 l6 4 l-6 4`;
  const path = document.createElementNS(byId("arrows").namespaceURI, "path");
  path.setAttribute("d", `${curve} ${head}`);
  return path;
}

function drawArrows() {
  const canvas = byId("arrows");
  const { top, width } = canvas.getBoundingClientRect();
  canvas.replaceChildren();
  if (sequences.length === 0 || poolLayout.tiled || width === 0) return;
  const arrows = [];
  for (const [logical, number] of tableOf(chosenSequence()).entries()) {
    if (number === HOLE) continue;
    const from = visibleMiddle(tableRows[logical], byId("logical"));
    const to = visibleMiddle(poolRows[number], byId("pool"));
    if (from !== null && to !== null) arrows.push(arrow(from - top, to - top, width));
  }
  canvas.append(...arrows);
}
