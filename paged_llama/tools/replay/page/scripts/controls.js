// What the buttons, clicks and keys do. Each action changes `view` (view.js) and redraws.

let playTimer = null;

function goTo(frame) {
  setFrame(frame);
  if (view.frame === lastFrame) pause();
  show();
}

function goToEvent(direction) {
  let frame = view.frame + direction;
  while (frames[frame]?.events.length === 0) frame += direction;
  goTo(frame);
}

/** Keeps showing this sequence's table. With null, each frame shows its subject (view.js). */
function follow(index) {
  setFollowed(index);
  show();
}

function followNext(direction) {
  if (sequences.length === 0) return;
  const place = sequenceOrder.indexOf(chosenSequence()) + direction;
  follow(sequenceOrder.at(place % sequences.length));
}

/** Explains an event and shows its sequence's table. With null, returns to the first events. */
function pickEvent(event) {
  pause();
  setEvent(event === null ? null : currentEvents().indexOf(event));
  show();
}

function showMoreEvents() {
  if (byId("more").hidden) return;
  const next = listedEvents.indexOf(shownEvents.at(-1)) + 1;
  pickEvent(listedEvents[next] ?? null);
}

function pickToken(position) {
  pause();
  setToken(chosenSequence(), position);
  show();
}

function pickBlock(number, position) {
  if (sequences.length === 0) return;
  pause();
  setBlock(number, position);
  show();
}

function switchTheme() {
  const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  view.theme = view.theme === other ? null : other;
  show();
}

function switchPanel(panel) {
  view.panel = panel;
  layOut();
  writeLink();
}

// ---- Playing ----

function pause() {
  clearTimeout(playTimer);
  playTimer = null;
  byId("play").textContent = "Play";
}

/** Paces a recording to last about half a minute. A frame with events stays twice as long. */
function play() {
  const pace = clamp(50, 30000 / frames.length, 1200); // milliseconds
  byId("play").textContent = "Pause";
  playTimer = setTimeout(
    () => {
      goTo(view.frame + 1);
      if (playTimer !== null) play();
    },
    currentEvents().length > 0 ? 2 * pace : pace,
  );
}

function playOrPause() {
  if (playTimer !== null) {
    pause();
    return;
  }
  if (view.frame === lastFrame) goTo(0);
  play();
}
