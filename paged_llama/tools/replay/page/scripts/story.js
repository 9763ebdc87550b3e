// The frame in words: what was computed, the events, and what one of them means.

let listedEvents = []; // the frame's events, in the order in which they are listed
let shownEvents = []; // a long list is cut into pages, and these are on the current page

function drawStory() {
  byId("step").textContent = titleOf(view.frame);
  byId("work").replaceChildren(...describeWork());
  drawEvents();
}

function describeWork() {
  const { moment, work } = frames[view.frame];
  if (moment === "start") return ["The requests have arrived."];
  if (moment === "ended") return ["The next tokens are chosen."];
  return work.split(/(Prefill|Decode)/).map((part) => {
    const isTerm = part === "Prefill" || part === "Decode";
    return isTerm ? glossaryLink(part.toLowerCase(), part) : part;
  });
}

/** First preemptions and events of the whole run, then the followed sequence's, then the rest. */
function orderEvents() {
  const events = currentEvents();
  const urgent = events.filter(({ kind, seq }) => kind === "preempted" || seq === null);
  const own = events.filter(({ seq }) => seq === followedOrSubject());
  return [...new Set([...byImportance(urgent), ...byImportance(own), ...events])];
}

/** The event whose meaning is shown. It is about the table's sequence, or about the whole run. */
function explainedEvent() {
  const fitsTable = ({ seq }) => seq === null || seq === chosenSequence();
  return pickedEvent() ?? shownEvents.find(fitsTable) ?? null;
}

function eventLine(event) {
  const { kind, seq, text } = event;
  const line = element("li", "", kindBadge(kind), " ");
  if (seq === null) line.append(`${text}.`);
  else line.append(chip(seq), ` ${text}.`);
  if (kind === "preempted") line.append(...resumptionSentence(seq));
  line.onclick = () => pickEvent(event);
  return line;
}

function drawEvents() {
  listedEvents = orderEvents();
  if (listedEvents.length === 0) {
    drawNoEvents();
    return;
  }
  const lines = listedEvents.map(eventLine);
  byId("events").replaceChildren(...lines);

  const { first, end } = pageWith(lines, Math.max(0, listedEvents.indexOf(pickedEvent())));
  shownEvents = listedEvents.slice(first, end);
  for (const [place, line] of lines.entries()) line.hidden = place < first || place >= end;
  const places = shownEvents.length > 1 ? `${first + 1}–${end}` : end;
  byId("more").textContent = `${places} of ${lines.length} events ›`;
  byId("more").hidden = shownEvents.length === lines.length;

  const explained = explainedEvent();
  if (explained) {
    lines[listedEvents.indexOf(explained)].classList.add("explained");
    byId("meaning").textContent = KINDS[explained.kind].meaning;
  } else {
    const { name } = sequences[chosenSequence()];
    byId("meaning").textContent =
      `The table is that of ${name}. Click an event to see its table and what it means.`;
  }
}

function drawNoEvents() {
  let line = "No block changes hands.";
  let meaning =
    "Each new token goes into an empty slot of a block that its sequence already holds.";
  if (frames[view.frame].moment === "start") {
    line = "Every block is free.";
    meaning =
      "Press → to go a step forward, and choose a sequence to follow its block table. " +
      "Dotted words open the glossary.";
  }
  shownEvents = [];
  byId("events").replaceChildren(element("li", "", line));
  byId("meaning").textContent = meaning;
  byId("more").hidden = true;
}

/** Cuts the list into pages of whole lines, and finds the page that has the wanted line. */
function pageWith(lines, wanted) {
  const boxes = lines.map((line) => line.getBoundingClientRect());
  const room = byId("events").clientHeight + 1;
  let first = 0;
  for (let end = 1; end < lines.length; end++) {
    const fits = boxes[end].bottom - boxes[first].top <= room;
    if (fits) continue;
    if (wanted < end) return { first, end };
    first = end;
  }
  return { first, end: lines.length };
}

/** The physical blocks of the events on show: the explained event's, then the shortest lists. */
function namedBlocks() {
  const lists = shownEvents.map((event) => event.blocks);
  lists.sort((one, other) => one.length - other.length);
  const explained = explainedEvent()?.blocks ?? [];
  // A sentence names up to five blocks by number, and only counts a longer list.
  return [...explained.slice(0, 5), ...lists.flat()];
}

/** For each block in the frame's events, a sign and a word for its part in the last of them. */
function markedBlocks() {
  const marks = new Map();
  for (const { kind, blocks } of currentEvents()) {
    const { sign, note = "" } = KINDS[kind];
    for (const block of blocks) marks.set(block, { sign, note });
    if (kind === "copied") marks.set(blocks[0], { sign, note: "source" });
  }
  return marks;
}
