// Small elements that the panels share.
// Text reaches the page through text nodes only, so a prompt can never become markup.

const byId = (id) => document.getElementById(id);
const pixelsPerRem = () => parseFloat(getComputedStyle(document.documentElement).fontSize);

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

const bold = (text) => element("b", "", text);

/** A word that opens the glossary at its entry. */
function glossaryLink(term, text) {
  const link = element("a", "", text);
  link.dataset.term = term;
  return link;
}

/** A link such as "step 13". It goes to that frame and follows the sequence `index`. */
function frameLink(frame, index) {
  const link = element("button", "link", titleOf(frame).toLowerCase());
  link.onclick = (event) => {
    event.stopPropagation(); // the event's line has a click handler of its own
    setFollowed(index);
    pause();
    goTo(frame);
  };
  return link;
}

/** A sentence with a link to the step in which a preempted sequence runs again. */
function resumptionSentence(index) {
  const frame = resumptionOf(index);
  return frame === null ? [] : [" It resumes in ", frameLink(frame, index), "."];
}

// A hue and a tone for each of twelve sequences. Yellow is kept for shared blocks, and hues that
// colour blindness would merge differ in tone.
const HUES = [245, 55, 150, 335, 290, 195, 15, 250, 135, 335, 185, 60];
const TONES = [0, 1, 2, 0, 2, 2, 2, 3, 0, 3, 0, 3];

/** Gives an element a sequence's colour. After twelve, the colours repeat with shifted hues. */
function paint(target, index) {
  const place = index % HUES.length;
  const turn = (11 * Math.floor(index / HUES.length)) % 26;
  target.style.setProperty("--hue", HUES[place] + turn);
  target.style.setProperty("--tone", TONES[place]);
  return target;
}

/** A sequence's name, in its colour. */
const chip = (index) => paint(element("span", "chip", sequences[index].name), index);

/** Chips for the first five of these sequences, and then "and 7 more". */
function chips(indices, total = indices.length) {
  const shown = indices.slice(0, 5).map(chip);
  const rest = total - shown.length;
  return rest > 0 ? [...shown, ` and ${formatNumber(rest)} more`] : shown;
}
