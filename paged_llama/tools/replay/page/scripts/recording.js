// The recording that recorder.py made, and what it says about any frame.
// A sequence is known by its index in `sequences`, and a physical block by its number.

const recording = JSON.parse(document.getElementById("data").textContent);
const { frames, sequences, numBlocks, blockSize, slidingWindow } = recording;
const lastFrame = frames.length - 1;

const HOLE = null; // in a block table, where a sliding window has given a block back
const NOT_FORKED = ["unforked", 0, 0, 0, 0, 0, []];
const NEVER_USED = [0, 0, 0, 0, []];

/** A history has an entry [frame, ...values] for each change. Finds the values at `frame`. */
function valuesAt(history, frame) {
  let low = 0;
  let high = history.length;
  while (low < high) {
    const middle = Math.floor((low + high) / 2);
    if (history[middle][0] <= frame) low = middle + 1;
    else high = middle;
  }
  return low > 0 ? history[low - 1].slice(1) : null;
}

/** The fields are those of SequenceState in recorder.py. */
function sequenceAt(index, frame = view.frame) {
  const values = valuesAt(sequences[index].history, frame) ?? NOT_FORKED;
  const [status, tokens, computed, written, pending, tableLength, guesses] = values;
  return { status, tokens, computed, written, pending, tableLength, guesses };
}

/** The fields are those of BlockState in recorder.py. */
function blockAt(number, frame = view.frame) {
  const values = valuesAt(recording.blocks[number] ?? [], frame) ?? NEVER_USED;
  const [filled, pending, writer, logical, holders] = values;
  return { number, filled, pending, writer, logical, holders };
}

function statusOfBlock({ holders, filled }) {
  if (holders.length > 1) return "shared";
  if (holders.length === 1) return "owned";
  return filled > 0 ? "cached" : "free";
}

/** `waiting` has only the front of the queue. */
function queuesAt(frame = view.frame) {
  const [running, waiting, numWaiting] = valuesAt(recording.queues, frame);
  return { running, waiting, numWaiting };
}

/** Tables are not recorded. This rebuilds one from each block's holders and logical index. */
function tableOf(index, frame = view.frame) {
  const table = Array(sequenceAt(index, frame).tableLength).fill(HOLE);
  if (table.length === 0) return table;
  for (const number of recording.blocks.keys()) {
    const { holders, logical } = blockAt(number, frame);
    if (holders.includes(index)) table[logical] = number;
  }
  return table;
}

const logicalBlockOf = (position) => Math.floor(position / blockSize);

/** The position from which a sequence's tokens were written in the frame on show. */
function firstWritten(index) {
  if (frames[view.frame].moment !== "computed") return Infinity;
  const { computed, written } = sequenceAt(index);
  return computed - written;
}

/** The frame in which a preempted sequence runs again, or null if the recording ends first. */
function resumptionOf(index) {
  for (const [frame, status] of sequences[index].history) {
    if (frame >= view.frame && frame <= lastFrame && status === "running") return frame;
  }
  return null;
}

function titleOf(frame) {
  const { step, moment } = frames[frame];
  if (moment === "start") return "Before step 1";
  return moment === "ended" ? `End of step ${step}` : `Step ${step}`;
}
