// The slider, and the marks above it that lead to frames with events.

const MARK_WIDTH = 24; // pixels
const MARK_SPACING = MARK_WIDTH + 0.5;

function drawSlider() {
  byId("slider").value = view.frame;
  byId("slider").setAttribute("aria-valuetext", titleOf(view.frame));
}

/** A mark for the most important event of each frame, at `x` pixels along the timeline. */
function candidateMarks(length) {
  const marks = [];
  for (const [frame, { events }] of frames.entries()) {
    if (events.length === 0) continue;
    const { kind } = byImportance(events)[0];
    const x = (length * frame) / Math.max(1, lastFrame);
    marks.push({ kind, frame, x, width: MARK_WIDTH });
  }
  return marks;
}

/** Moves marks apart so that none covers another, and narrows them if there are too many. */
function spreadOut(marks, length) {
  const spacing = Math.min(MARK_SPACING, length / marks.length);
  for (let place = 1; place < marks.length; place++) {
    marks[place].x = Math.max(marks[place].x, marks[place - 1].x + spacing);
  }
  for (const [place, mark] of marks.entries()) {
    const numAfter = marks.length - 1 - place;
    mark.x = Math.min(mark.x, length - numAfter * spacing);
    mark.width = Math.min(MARK_WIDTH, spacing);
  }
}

/** Every preemption gets a mark. The other events get what room is left, by importance. */
function layOutMarks() {
  const length = byId("marks").clientWidth;
  const candidates = byImportance(candidateMarks(length));
  const placed = candidates.filter(({ kind }) => kind === "preempted");
  spreadOut(placed, length);
  for (const mark of candidates.slice(placed.length)) {
    if (placed.every(({ x }) => Math.abs(x - mark.x) >= MARK_SPACING)) placed.push(mark);
  }
  byId("marks").replaceChildren(...placed.map(markButton));
}

function markButton({ kind, frame, x, width }) {
  const button = element("button", kind, width >= MARK_WIDTH / 2 ? KINDS[kind].sign : "");
  button.style.left = `${x - width / 2}px`;
  button.style.width = `${width}px`;
  button.title = `${titleOf(frame)}: ${kind}`;
  button.ariaLabel = button.title;
  button.tabIndex = -1; // the keyboard has Shift and the arrows
  button.onclick = () => {
    pause();
    setFollowed(null); // so that the table is that of the marked event
    goTo(frame);
  };
  return button;
}
