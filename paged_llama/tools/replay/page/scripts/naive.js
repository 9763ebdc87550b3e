// The naive panel: the same running sequences in the same memory, but without paging. That memory
// is the slab, in which each sequence reserves a whole row of --max-seq-len slots.

const SLAB_LABELS = 7; // the part of a row's width, in rem, that is not available for words

const slab = planSlab();
const slabHistory = assignSlabRows();

/** The slab's shape. If no full row fits, rows are cut to this run's longest sequence. */
function planSlab() {
  const slots = numBlocks * blockSize;
  let longest = 1;
  for (const index of sequences.keys()) {
    for (const [, , tokens] of sequences[index].history) longest = Math.max(longest, tokens);
  }
  const rowSlots = recording.maxSeqLen <= slots ? recording.maxSeqLen : Math.min(longest, slots);
  const numRows = Math.floor(slots / rowSlots);
  return {
    slots,
    rowSlots,
    numRows,
    numRowsDrawn: Math.min(numRows, Math.max(sequences.length, 32)),
    spareSlots: slots % rowSlots, // too few for one more row, so nobody can use them
    isOutgrown: longest > slots + 1, // an answer's last token needs no slot
  };
}

/** A history of each row's sequence (null if free). A sequence keeps its row while it runs. */
function assignSlabRows() {
  const history = [];
  let rows = [];
  for (const [frame, running] of recording.queues) {
    rows = rows.map((index) => (running.includes(index) ? index : null));
    for (const index of running) {
      if (rows.includes(index)) continue;
      const row = rows.includes(null) ? rows.indexOf(null) : rows.length;
      if (row < slab.numRows) rows[row] = index;
    }
    history.push([frame, rows]);
  }
  return history;
}

function setUpNaive() {
  const size = `${counted(slab.numRows, "row")} of ${counted(slab.rowSlots, "slot")}`;
  byId("slab-size").textContent = size;
  if (slab.spareSlots > 0) {
    const spare = counted(slab.spareSlots, "spare slot");
    byId("spare").append(element("small", "", `${spare}: too few for a row`));
  }
  if (slab.rowSlots !== recording.maxSeqLen) {
    const instead = slab.isOutgrown
      ? "Here one row has them all, and a sequence outgrows it."
      : "Here the rows are cut to this run's longest sequence, which no server knows beforehand.";
    byId("too-long").textContent =
      `Out of memory: a full row needs ${counted(recording.maxSeqLen, "slot")} ` +
      `and there are only ${formatNumber(slab.slots)}. ${instead}`;
  }
}

function layOutSlab() {
  const box = byId("slab");
  const slotWidth = (box.clientWidth / pixelsPerRem() - SLAB_LABELS) / blockSize;
  box.classList.toggle("many", slab.numRowsDrawn > 14);
  box.classList.toggle("wordless", slotWidth < NARROWEST_WORD);
}

/** The positions that a window has left behind. A slab cannot give their slots back. */
function stalePositions(index) {
  if (slidingWindow === null) return [];
  const table = tableOf(index);
  const positions = range(table.length * blockSize);
  return positions.filter((position) => table[logicalBlockOf(position)] === HOLE);
}

/** What a sequence's row holds, in the form that `strip` takes. */
function slabContents(index) {
  if (index === null) return { index, start: 0, filled: 0, pending: 0 };
  const { computed, pending } = sequenceAt(index);
  return {
    index,
    start: 0,
    filled: computed,
    pending: Math.min(pending, slab.rowSlots - computed),
    freshFrom: firstComputedInSlab(index),
  };
}

/** The slab shares nothing, so it also computes what the pool has found in its prefix cache. */
function firstComputedInSlab(index) {
  const first = firstWritten(index);
  if (first === Infinity) return first;
  return Math.min(first, sequenceAt(index, view.frame - 1).computed);
}

function slabWords(contents) {
  const words = strip(contents, slab.rowSlots);
  if (contents.index === null) return words;
  const tokens = words.querySelectorAll(".token");
  for (const position of stalePositions(contents.index)) tokens[position].classList.add("stale");
  return words;
}

function slabBar(contents) {
  const bar = element("div", "strip partial bar");
  if (contents.filled > 0) bar.append(element("small", "", counted(contents.filled, "token")));
  return tint(bar, contents, slab.rowSlots);
}

function slabRow(index) {
  const contents = slabContents(index);
  const slots = poolLayout.tiled ? slabBar(contents) : slabWords(contents);
  slots.title = `${formatNumber(contents.filled)} of ${counted(slab.rowSlots, "slot")} filled`;
  if (index === null) return element("div", "slab-row free", element("span", "chip"), slots);
  return paint(element("div", "slab-row", chip(index), slots), index);
}

function drawNaive() {
  const [owners] = valuesAt(slabHistory, view.frame);
  const fits = (index) => index !== null && sequenceAt(index).computed <= slab.rowSlots;
  const rows = owners.map((index) => (fits(index) ? index : null));
  const drawn = range(slab.numRowsDrawn).map((row) => slabRow(rows[row] ?? null));
  byId("slab").replaceChildren(...drawn);
  drawNaiveFigures(rows.filter((index) => index !== null));
}

function drawNaiveFigures(placed) {
  const { running } = queuesAt();
  const leftOut = running.filter((index) => !placed.includes(index));
  byId("left-out").replaceChildren();
  if (leftOut.length > 0) byId("left-out").append("No row for", ...chips(leftOut));

  const slots = placed.length > 0 ? placed.length * slab.rowSlots + slab.spareSlots : 0;
  const written = sum(placed.map(slabContents).map(({ filled, pending }) => filled + pending));
  const stale = placed.flatMap(stalePositions).length;
  const noun = slab.spareSlots > 0 ? "held or spare slot" : "held slot";
  const waste = describeWaste(slots, written - stale, noun, stale > 0 ? "unused" : "empty");
  const outOf = leftOut.length > 0 ? ` of ${formatNumber(running.length)}` : "";
  const count = `${formatNumber(placed.length)}${outOf} running, `;
  byId("naive-figures").replaceChildren(count, element("span", "", waste));
}
