// The pool of physical blocks, with a row of words for each block if there is room.

// New blocks are taken in order of number. Of a large pool, we draw only those that were ever used.
const numBlocksDrawn = numBlocks <= 256 ? numBlocks : recording.blocks.length;

// Sizes in rem.
const LOWEST_ROW = 1.15;
const COMFORTABLE_ROW = 1.25;
const LINE_OF_WORDS = 1.05;
const ROW_LABELS = 10.5; // the width of a row's number and its holders
const NARROWEST_SLOT = 0.7;

const poolLayout = {
  tiled: false, // whether blocks are tiles, which stand side by side on shelves
  slotsPerLine: blockSize,
  blocksPerRow: 1,
};
let poolRows = []; // the rows of words, or the shelves
let poolBlocks = []; // an element for each block: a row of words, or a tile

function setUpPool() {
  byId("pool-size").textContent = formatNumber(numBlocks);
  byId("pool-noun").textContent = numBlocks === 1 ? "physical block" : "physical blocks";
  byId("block-size").textContent = counted(blockSize, "slot");
  if (numBlocksDrawn < numBlocks) {
    const unused = counted(numBlocks - numBlocksDrawn, "block");
    byId("untouched").textContent = `Not drawn: ${unused} never used.`;
  }
}

/** The pool's box, in rem. */
function poolSize() {
  const { clientWidth, clientHeight } = byId("pool");
  return { width: clientWidth / pixelsPerRem(), height: clientHeight / pixelsPerRem() };
}

function setRowHeight(rem) {
  byId("pool").style.setProperty("--row", `${Math.floor(rem * pixelsPerRem())}px`);
}

/** Gives the pool as much detail as there is room for. */
function layOutPool() {
  const pool = byId("pool");
  pool.replaceChildren();
  document.body.className = "rows";
  const { width, height } = poolSize();
  const rowHeight = clamp(LOWEST_ROW, height / numBlocks, Math.max(2.4, 0.3 * blockSize));
  const slotsPerLine = wrapSlots(width - ROW_LABELS, rowHeight);
  const slotWidth = (width - ROW_LABELS) / slotsPerLine;
  const rowsFit = numBlocks <= 16 || numBlocks * COMFORTABLE_ROW <= height;
  if (!rowsFit || slotWidth < NARROWEST_SLOT) {
    layOutTiles();
    return;
  }
  Object.assign(poolLayout, { tiled: false, slotsPerLine, blocksPerRow: 1 });
  pool.className = slotsPerLine > 4 && slotWidth < NARROWEST_WORD ? "wordless" : "";
  setRowHeight(rowHeight);
}

/** The number of slots in a line. It is halved while words are cramped and more lines fit. */
function wrapSlots(width, rowHeight) {
  let slotsPerLine = blockSize;
  for (let lines = 2; lines * LINE_OF_WORDS <= rowHeight; lines *= 2) {
    if (width / slotsPerLine >= 2 * NARROWEST_WORD) break;
    slotsPerLine = Math.ceil(slotsPerLine / 2);
  }
  return slotsPerLine;
}

/** The reference count and the holders, and what has just happened to the block. */
function holdersLabel(block, mark) {
  const { holders } = block;
  // The count says enough about a block that has just become shared.
  const hasNote = mark !== undefined && (mark.note !== "" || holders.length < 2);
  const label = element("span", "users");
  if (holders.length === 0) label.append(statusOfBlock(block));
  else label.append(element("b", "count", `×${holders.length}`));
  if (holders.length <= (hasNote ? 1 : 3)) label.append(...holders.map(chip));
  if (hasNote) label.append(element("b", "note", `${mark.sign} ${mark.note}`));
  else if (holders.length === 1 && isSink(block.logical))
    label.append(element("b", "sink", "sink"));
  return label;
}

function poolRow(block, isInTable, mark) {
  const { number, writer, logical, holders, filled } = block;
  const contents = {
    ...block,
    // A block that was freed in this frame may still show rejected guesses.
    index: holders.length > 0 || filled > 0 || mark ? writer : null,
    start: logical * blockSize,
    freshFrom: holders.length > 0 ? firstWritten(writer) : Infinity,
  };
  const row = element("div", `row ${statusOfBlock(block)}`, element("span", "number", number));
  row.append(strip(contents, blockSize, poolLayout.slotsPerLine), holdersLabel(block, mark));
  row.classList.toggle("chosen", isInTable);
  row.classList.toggle("marked", mark !== undefined);
  row.onclick = (event) => pickBlock(number, clickedPosition(event, Infinity));
  return paint(row, writer);
}

function drawPool(table, marks) {
  const blocks = range(numBlocksDrawn).map((number) => blockAt(number));
  const inTable = new Set(table);
  const drawWith = (draw) =>
    blocks.map((block) => draw(block, inTable.has(block.number), marks.get(block.number)));
  if (poolLayout.tiled) {
    drawWith(updateTile);
  } else {
    poolRows = drawWith(poolRow);
    poolBlocks = poolRows;
    byId("pool").replaceChildren(...poolRows);
  }
  drawPoolFigures(blocks.filter((block) => block.holders.length > 0));
}

/** A slot that awaits a token of a long prompt is not waste. */
function drawPoolFigures(held) {
  const used = sum(held.map((block) => block.filled + block.pending));
  byId("paged-figures").replaceChildren(
    `${formatNumber(queuesAt().running.length)} running`,
    element("span", "wide", ` in ${formatNumber(held.length)} of ${counted(numBlocks, "block")}`),
    `, ${describeWaste(held.length * blockSize, used)}`,
  );
}

/** Highlights the addressed token's block, and scrolls to it and to the events' blocks. */
function revealInPool() {
  const { position, block } = addressedToken();
  const wanted = namedBlocks();
  byId("pool").querySelector(".addressed")?.classList.remove("addressed");
  if (block !== null) {
    poolBlocks[block].classList.add("addressed");
    highlightToken(poolBlocks[block], position);
    wanted.unshift(block);
  }
  const { blocksPerRow } = poolLayout;
  const rows = wanted.map((number) => Math.floor(number / blocksPerRow));
  const nameRows = (first, end) => nameBlocks(first * blocksPerRow, end * blocksPerRow);
  showRows(byId("pool"), poolRows, rows, nameRows);
}
