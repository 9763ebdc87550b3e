// For --lesson speculate: guessed tokens. For --lesson window: sink blocks, which always stay in a
// table, and holes, which are table entries whose blocks have been given back.

/** The word that is guessed at a position, or null. Guesses are a sequence's last tokens. */
function guessAt(index, position, frame = view.frame) {
  const { tokens, guesses } = sequenceAt(index, frame);
  const firstGuess = tokens - guesses.length;
  return guesses[position - firstGuess] ?? null;
}

/** "guess" while a guess is computed, "accepted" or "rejected" when that step ends, or null. */
function guessStatusAt(index, position) {
  if (guessAt(index, position) !== null) return "guess";
  if (guessAt(index, position, view.frame - 1) === null) return null;
  const { status, computed } = sequenceAt(index);
  if (status !== "running") return null;
  return position < computed ? "accepted" : "rejected";
}

const isRejected = (index, position) => guessStatusAt(index, position) === "rejected";

/** The word in a position's slot. Nothing erases a rejected guess, so it is still there. */
function wordAt(index, position) {
  if (isRejected(index, position)) return guessAt(index, position, view.frame - 1);
  return guessAt(index, position) ?? sequences[index].words[position];
}

const isSink = (logical) => slidingWindow !== null && logical < slidingWindow.sinks;

/** Whether an event of some frame made a hole at this place in this sequence's table. */
function leavesHole({ kind, seq, blocks }, frame, index, logical) {
  return kind === "slid" && seq === index && blockAt(blocks[0], frame - 1).logical === logical;
}

function isNewHole(index, logical) {
  return currentEvents().some((event) => leavesHole(event, view.frame, index, logical));
}

/** Which physical block left a hole in a table, and in which frame. */
function originOfHole(index, logical) {
  let owner = index;
  for (let frame = view.frame; frame > 0; frame--) {
    if (sequenceAt(owner, frame).status === "unforked") {
      // A fork has inherited its holes from the first sample of its request.
      owner = sequences.findIndex(({ request }) => request === sequences[index].request);
    }
    const event = frames[frame].events.find((each) => leavesHole(each, frame, owner, logical));
    if (event) return { block: event.blocks[0], frame };
  }
}

function describeWindow() {
  const { blocks, sinks } = slidingWindow;
  const size = `${counted(blocks, "block")} (${counted(blocks * blockSize, "slot")})`;
  const sinkLink = glossaryLink("sink", counted(sinks, "sink block"));
  return [glossaryLink("window", "Window"), `: the latest ${size}, and `, sinkLink];
}
