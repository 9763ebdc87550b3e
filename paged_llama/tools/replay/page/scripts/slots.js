// Memory drawn as slots: a strip of words, or a bar that is partly tinted.

const NARROWEST_WORD = 1.9; // rem: words cannot be read in a narrower slot
const MOST_EMPTY_SLOTS = 256; // a strip draws at most this many after its last token

function wordSlot(className, index, position) {
  const word = spelled(wordAt(index, position));
  const slot = element("span", className, word);
  slot.dataset.position = position;
  slot.title = `Position ${position}: ${word}`;
  return slot;
}

/** The slot at an offset of a strip. `contents` is as for `strip`. */
function slotOf(contents, offset) {
  const { index, start, filled, pending, freshFrom } = contents;
  if (index === null) return element("span", "");
  const position = start + offset;
  const guessStatus = guessStatusAt(index, position);
  if (offset < filled) {
    const slot = wordSlot("token", index, position);
    slot.classList.toggle("fresh", position >= freshFrom);
    if (guessStatus !== null) slot.classList.add(guessStatus);
    return slot;
  }
  if (guessStatus === "rejected") return wordSlot("rejected", index, position);
  return element("span", offset < filled + pending ? "pending" : "");
}

/**
 * `numSlots` slots, in lines of `perLine`. `contents` says whose tokens they hold (`index`, or
 * null), the first one's position (`start`), how many are `filled`, how many more are `pending`,
 * and from which position they were just written (`freshFrom`).
 */
function strip(contents, numSlots = blockSize, perLine = blockSize) {
  const numDrawn = Math.min(numSlots, contents.filled + MOST_EMPTY_SLOTS);
  const slots = range(numDrawn).map((offset) => slotOf(contents, offset));
  const whole = element("div", blockSize > 4 ? "strip long" : "strip");
  for (let first = 0; first < numDrawn; first += perLine) {
    const line = element("div", "slots", ...slots.slice(first, first + perLine));
    line.style.setProperty("--slots", line.children.length);
    if (first > 0) line.style.width = `${(100 * line.children.length) / perLine}%`;
    whole.append(line);
  }
  if (numDrawn < numSlots) {
    whole.append(element("small", "", `and ${formatNumber(numSlots - numDrawn)} more`));
  }
  return whole;
}

/** The position of the word that a click has hit, or else `otherwise`. */
function clickedPosition(event, otherwise) {
  const { position } = event.target.dataset;
  return position === undefined ? otherwise : Number(position);
}

/** Highlights the token at a position, if the row has it. */
function highlightToken(row, position) {
  const slot = row.querySelector(`[data-position="${position}"]`);
  slot?.classList.add("picked");
  return slot;
}

/** Sets how much of a "partial" element is tinted. Even one token gets a visible width. */
function tint(target, { filled, pending }, numSlots) {
  const width = (count) => (count > 0 ? `max(3px, ${(100 * count) / numSlots}%)` : "0px");
  target.style.setProperty("--filled", width(filled));
  target.style.setProperty("--used", width(filled + pending));
  return target;
}
