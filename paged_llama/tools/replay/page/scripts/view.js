// What the reader is looking at. Everything on the page is drawn from this and the recording.

const view = {
  frame: 0,
  followed: null, // the sequence that the reader has chosen to follow from frame to frame
  event: null, // the index of the frame's event that the reader has picked
  position: null, // the picked token. Without one, the newest token's address is spelled out.
  block: null, // a picked physical block that is in no table, or that holds no token
  panel: "pool", // on a phone, which shows one of "pool", "sequence" and "naive"
  theme: null, // "light" or "dark", if not the system's
};

/** Each frame's subject: the sequence of its most important event, or else a running one. */
function findSubjects() {
  const subjects = [];
  let subject = 0;
  for (const [frame, { events }] of frames.entries()) {
    const event = byImportance(events).find(({ seq }) => seq !== null);
    const { running } = queuesAt(frame);
    if (event) subject = event.seq;
    else if (running.length > 0 && !running.includes(subject)) subject = running[0];
    subjects.push(subject);
  }
  return subjects;
}

const subjects = findSubjects();

const currentEvents = () => frames[view.frame].events;
const pickedEvent = () => currentEvents()[view.event] ?? null;
const followedOrSubject = () => view.followed ?? subjects[view.frame];
const hasPick = () => view.position !== null || view.block !== null;

/** The sequence whose block table is on show. */
const chosenSequence = () => pickedEvent()?.seq ?? followedOrSubject();

/** The token whose address is spelled out. `block` is null at a hole, or if there is no table. */
function addressedToken() {
  const index = chosenSequence();
  const position = view.position ?? sequenceAt(index).computed - 1;
  const logical = logicalBlockOf(position);
  // A rejected guess's block may have left the table just now.
  const table = tableOf(index, isRejected(index, position) ? view.frame - 1 : view.frame);
  return { position, logical, block: view.block ?? table[logical] ?? null };
}

// ---- Changing the view. These functions do not redraw. ----

function clearPicks() {
  view.event = null;
  view.position = null;
  view.block = null;
}

function setFrame(frame) {
  view.frame = clamp(0, frame, lastFrame);
  clearPicks();
}

function setFollowed(index) {
  view.followed = index;
  clearPicks();
}

function setEvent(index) {
  clearPicks();
  view.event = index;
}

/** Picks a token of a sequence, and follows that sequence unless the picked event is about it. */
function setToken(index, position) {
  if (pickedEvent()?.seq !== index) setFollowed(index);
  view.position = position;
  view.block = null;
}

/** Picks a token in a physical block, by default its last. The block may be free or cached. */
function setBlock(number, position = Infinity) {
  const { holders, writer, logical, filled } = blockAt(number);
  const index = holders.includes(chosenSequence()) ? chosenSequence() : writer;
  if (isRejected(index, position)) {
    setToken(index, position);
  } else if (filled > 0) {
    const start = logical * blockSize;
    setToken(index, clamp(start, position, start + filled - 1));
    if (holders.length === 0) view.block = number;
  } else {
    if (holders.length > 0) setToken(index, null);
    view.position = null;
    view.block = number;
  }
}
