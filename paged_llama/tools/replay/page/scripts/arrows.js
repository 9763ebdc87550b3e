// The arrows from the block table's entries to their physical blocks.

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
