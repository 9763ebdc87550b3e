// Keyboard shortcuts. The actions themselves are in controls.js.

/** Moves through the events or the pool if one has the focus, and otherwise through the tokens. */
function moveDown(direction, far) {
  if (sequences.length === 0) return;
  const focus = document.activeElement.id;
  if (focus === "events" && listedEvents.length > 0) {
    const place = listedEvents.indexOf(explainedEvent()) + direction;
    pickEvent(listedEvents[clamp(0, place, listedEvents.length - 1)]);
  } else if (focus === "pool") {
    const stride = far ? poolLayout.blocksPerRow : 1;
    const number = (addressedToken().block ?? -1) + direction * stride;
    pickBlock(clamp(0, number, numBlocksDrawn - 1));
  } else {
    const { computed } = sequenceAt(chosenSequence());
    const position = addressedToken().position + direction * (far ? blockSize : 1);
    if (computed > 0) pickToken(clamp(0, position, computed - 1));
  }
}

function moveForward(direction, far) {
  if (far) goToEvent(direction);
  else goTo(view.frame + direction);
}

// Each action is told whether Shift is held.
const KEY_ACTIONS = {
  arrowup: (shift) => moveDown(-1, shift),
  arrowdown: (shift) => moveDown(1, shift),
  arrowleft: (shift) => moveForward(-1, shift),
  arrowright: (shift) => moveForward(1, shift),
  pageup: (shift) => moveForward(-1, shift), // what a presenter's remote control sends
  pagedown: (shift) => moveForward(1, shift),
  home: () => goTo(0),
  end: () => goTo(lastFrame),
  " ": () => playOrPause(),
  j: () => followNext(1),
  k: () => followNext(-1),
  m: () => showMoreEvents(),
  "?": () => openGlossary(),
};

/** Whether the focused element handles this key itself, as a button handles Space. */
function belongsToFocus({ key, target }) {
  if (key === " ") return target.matches("button");
  if (key === "ArrowUp" || key === "ArrowDown") return target.matches("#text, #slab, #slider");
  return false;
}

function onKey(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || byId("glossary").open) return;
  const action = KEY_ACTIONS[event.key.toLowerCase()];
  if (!action || belongsToFocus(event)) return;
  event.preventDefault();
  action(event.shiftKey);
}
