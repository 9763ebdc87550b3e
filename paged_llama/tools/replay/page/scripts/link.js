// The URL names the current view: #step=8&seq=B&pos=5, or #step=8-end for the end of a step.

// Browsers drop or refuse changes that come too fast. Safari allows the fewest: 100 in 30 seconds.
const LINK_INTERVAL = 320; // milliseconds

let linkTimer = null;
let linkWrittenAt = -Infinity;

const stepName = ({ step, moment }) => (moment === "ended" ? `${step}-end` : `${step}`);

function currentLink() {
  const parts = {
    step: stepName(frames[view.frame]),
    seq: sequences[view.followed]?.name ?? null,
    event: view.event,
    pos: view.position,
    block: view.block,
    view: view.panel === "pool" ? null : view.panel,
    theme: view.theme,
  };
  return new URLSearchParams(Object.entries(parts).filter(([, value]) => value !== null));
}

function writeLink() {
  clearTimeout(linkTimer);
  const wait = linkWrittenAt + LINK_INTERVAL - performance.now();
  if (wait > 0) {
    linkTimer = setTimeout(writeLink, wait);
    return;
  }
  linkWrittenAt = performance.now();
  try {
    history.replaceState(null, "", `#${currentLink()}`);
  } catch {
    // In a notebook's <iframe srcdoc> the page has no address of its own.
  }
}

/** The frame that a link names, or else the nearest. */
function frameNamed(name) {
  const exact = frames.findIndex((frame) => stepName(frame) === name);
  if (exact >= 0) return exact;
  const step = parseFloat(name);
  if (!Number.isNaN(step)) return frames.findLastIndex((frame) => frame.step <= step);
  return frames[0].events.length > 0 ? 0 : 1; // the first frame's only events are refusals
}

/** Sets the view from the URL, ignoring any part that names nothing in this recording. */
function readLink() {
  const link = new URLSearchParams(location.hash.slice(1));
  const numberBelow = (name, limit) => {
    const number = parseInt(link.get(name));
    return number >= 0 && number < limit ? number : null;
  };
  const oneOf = (name, choices) => choices.find((choice) => choice === link.get(name)) ?? null;

  view.panel = oneOf("view", ["sequence", "naive"]) ?? "pool";
  view.theme = oneOf("theme", ["light", "dark"]);
  setFrame(frameNamed(link.get("step")));
  const followed = sequences.findIndex(({ name }) => name === link.get("seq"));
  setFollowed(followed >= 0 ? followed : null);
  setEvent(numberBelow("event", currentEvents().length));
  if (sequences.length === 0) return;

  const index = chosenSequence();
  const position = numberBelow("pos", Infinity);
  const block = numberBelow("block", numBlocksDrawn);
  if (block !== null) {
    setBlock(block, position ?? Infinity);
  } else if (position !== null) {
    const hasSlot = position < sequenceAt(index).computed || isRejected(index, position);
    if (hasSlot) view.position = position;
  }
}
