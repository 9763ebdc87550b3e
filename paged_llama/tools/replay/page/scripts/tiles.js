// A pool that is too large for words: a tile for each block, in rows of equal length (shelves).

const SHELF_LENGTHS = [4, 5, 8, 10, 15, 20, 25, 30, 40, 50];

// Sizes in rem.
const LOWEST_TILE = 1.3;
const NUMBERED_TILE = 2.5; // a tile this large has room for its block's number
const SHELF_LABEL = 2.6; // smaller tiles have only a number at the start of each shelf

/** The shortest shelves that show every tile, or else the longest that leave the names legible. */
function chooseShelfLength({ width, height }) {
  const longestName = sequences.reduce((most, { name }) => Math.max(most, name.length), 1);
  const narrowestTile = 0.7 + 0.65 * longestName;
  let chosen = SHELF_LENGTHS[0];
  for (const length of SHELF_LENGTHS) {
    if ((width - SHELF_LABEL) / length < narrowestTile) break;
    chosen = length;
    const tileHeight = height / Math.ceil(numBlocksDrawn / length);
    if (tileHeight >= (length <= 8 ? NUMBERED_TILE : LOWEST_TILE)) break;
  }
  return chosen;
}

function layOutTiles() {
  const pool = byId("pool");
  document.body.className = "tiles";
  const size = poolSize();
  const length = chooseShelfLength(size);
  const tileHeight = size.height / Math.ceil(numBlocksDrawn / length);
  const numbered = tileHeight >= NUMBERED_TILE && size.width / length > NUMBERED_TILE;
  Object.assign(poolLayout, { tiled: true, blocksPerRow: length });
  pool.className = numbered ? "numbered" : "dense";
  pool.style.setProperty("--across", length);
  setRowHeight(clamp(LOWEST_TILE, tileHeight, numbered ? 4 : 2));

  poolBlocks = range(numBlocksDrawn).map((number) => {
    const tile = element("div", "tile");
    tile.onclick = () => pickBlock(number);
    return tile;
  });
  poolRows = [];
  for (let first = 0; first < numBlocksDrawn; first += length) {
    const shelf = element("div", "shelf", ...poolBlocks.slice(first, first + length));
    if (!numbered) shelf.prepend(element("span", "number", first));
    poolRows.push(shelf);
    pool.append(shelf);
  }
}

function tileText({ holders, filled }) {
  if (holders.length > 1) return `×${holders.length}`;
  if (holders.length === 1) return sequences[holders[0]].name;
  return filled > 0 ? "~" : "";
}

/** There may be thousands of tiles, so each is kept, and redrawn only when it has changed. */
function updateTile(block, isInTable, mark) {
  const { number, filled, pending, holders, writer } = block;
  const tile = poolBlocks[number];
  const drawnFrom = `${filled} ${pending} ${holders} ${isInTable} ${mark?.sign}`;
  if (tile.drawnFrom === drawnFrom) return;
  tile.drawnFrom = drawnFrom;

  const status = statusOfBlock(block);
  tile.className = `tile ${status}`;
  tile.classList.toggle("chosen", isInTable);
  tile.classList.toggle("marked", mark !== undefined);
  tile.classList.toggle("partial", holders.length > 0 && filled < blockSize);
  paint(tile, writer);
  tint(tile, block, blockSize);

  tile.replaceChildren(element("b", holders.length > 9 ? "squeezed" : "", tileText(block)));
  if (byId("pool").className === "numbered") {
    tile.prepend(element("small", "", number, element("b", "note", mark?.sign ?? "")));
  }
  const names = holders.map((index) => sequences[index].name).join(", ");
  tile.title = `Block ${number}: ${names || status}, ${filled} of ${counted(blockSize, "slot")}`;
}

/** Says which part of a pool that scrolls is in view, as many browsers hide their scroll bars. */
function drawRangeInView() {
  const pool = byId("pool");
  byId("in-view").textContent = "";
  if (!poolLayout.tiled || pool.scrollHeight <= pool.clientHeight) return;
  const isInView = (shelf) => visibleMiddle(shelf, pool) !== null;
  const first = poolRows.findIndex(isInView) * poolLayout.blocksPerRow;
  const end = (poolRows.findLastIndex(isInView) + 1) * poolLayout.blocksPerRow;
  byId("in-view").textContent = `↕ ${first}–${Math.min(end, numBlocksDrawn) - 1} shown`;
}
