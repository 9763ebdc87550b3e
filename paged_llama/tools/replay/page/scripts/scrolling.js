// Brings the rows that the page's text mentions into view, in a box too small for all its rows.
// If those rows lie far apart, the rows between them are folded: hidden behind a marker.

const MOST_WANTED_ROWS = 40; // no box has room for more

// `marker` is the room in rem that the style sheet gives the marker of skipped rows.
const DOWN = { start: "top", end: "bottom", room: "clientHeight", marker: 1 };
const ACROSS = { start: "left", end: "right", room: "clientWidth", marker: 2.2 };

/** Scrolls a box to one of its elements. scrollIntoView would scroll a notebook around it too. */
function reveal(box, target) {
  const outer = box.getBoundingClientRect();
  const inner = target.getBoundingClientRect();
  const distance = (axis) => {
    const before = Math.floor(inner[axis.start] - outer[axis.start]);
    const after = Math.ceil(inner[axis.end] - outer[axis.start] - box[axis.room]);
    return before < 0 ? before : clamp(0, after, before);
  };
  const across = distance(ACROSS);
  const down = distance(DOWN);
  if (across !== 0 || down !== 0) box.scrollBy(across, down);
}

/** How far down the window a row's middle is, or null if its box does not show it. */
function visibleMiddle(row, box) {
  if (row.hidden) return null;
  const { top, height } = row.getBoundingClientRect();
  const middle = top + height / 2;
  const shown = box.getBoundingClientRect();
  return middle >= shown.top && middle <= shown.bottom ? middle : null;
}

function unfold(box) {
  for (const marker of box.querySelectorAll(".skipped")) marker.remove();
  for (const row of box.querySelectorAll(":scope > [hidden]")) row.hidden = false;
}

/** Hides some rows behind a marker that says which they are. A click on it shows them again. */
function fold(box, rows, label) {
  const marker = element("div", "skipped", "⋯", element("span", "", ` ${label} skipped ⋯`));
  marker.title = `Show ${label}`;
  marker.onclick = () => {
    unfold(box);
    drawAfterScrolling();
  };
  rows[0].before(marker);
  for (const row of rows) row.hidden = true;
}

/** The pixels that are saved by folding the rows from `first` up to but not including `end`. */
function savingOf(rows, first, end, axis) {
  const from = rows[first - 1].getBoundingClientRect()[axis.end];
  const to = rows[end].getBoundingClientRect()[axis.start];
  return to - from - axis.marker * pixelsPerRem();
}

/**
 * The runs of rows that lie between some kept rows and are worth folding.
 * `extent` is the distance from the first kept row to the last, with nothing folded.
 */
function measureGaps(rows, kept, axis) {
  const sorted = kept.toSorted((one, other) => one - other);
  const gaps = [];
  for (let place = 1; place < sorted.length; place++) {
    const first = sorted[place - 1] + 1;
    const end = sorted[place];
    const saving = savingOf(rows, first, end, axis);
    if (saving > 0) gaps.push({ first, end, saving });
  }
  const from = rows[sorted[0]].getBoundingClientRect()[axis.start];
  const to = rows[sorted.at(-1)].getBoundingClientRect()[axis.end];
  return { gaps, extent: to - from };
}

/** As many of the wanted rows as a box has room for, if all that lies between them is folded. */
function rowsThatFit(rows, wanted, axis, room) {
  const [first, ...others] = new Set(wanted);
  const kept = [first];
  for (const row of others.slice(0, MOST_WANTED_ROWS)) {
    const { gaps, extent } = measureGaps(rows, [...kept, row], axis);
    if (extent - sum(gaps.map((gap) => gap.saving)) <= room) kept.push(row);
  }
  return kept;
}

/**
 * Brings some of a box's rows into view. `wanted` has their indices, the most wanted first. Where
 * they lie too far apart, rows between them are folded, and `nameRows(first, end)` names those.
 */
function showRows(box, rows, wanted, nameRows) {
  unfold(box);
  if (wanted.length === 0 || !box.checkVisibility()) return;
  const axis = getComputedStyle(box).display === "flex" ? ACROSS : DOWN;
  const room = box[axis.room] + 0.5; // clientHeight and clientWidth are rounded
  const kept = rowsThatFit(rows, wanted, axis, room);
  const { gaps, extent } = measureGaps(rows, kept, axis);
  let excess = extent - room;
  for (const gap of gaps.toSorted((one, other) => other.saving - one.saving)) {
    if (excess <= 0) break;
    let end = gap.end; // no more of the gap is folded than is needed
    while (savingOf(rows, gap.first, end - 1, axis) >= excess) end--;
    fold(box, rows.slice(gap.first, end), nameRows(gap.first, end));
    excess -= gap.saving;
  }
  for (const row of kept.toReversed()) reveal(box, rows[row]);
}

/** "block 7" or "blocks 7–12", from `first` up to but not including `end`. */
function nameBlocks(first, end) {
  return end - first === 1 ? `block ${first}` : `blocks ${first}–${end - 1}`;
}
