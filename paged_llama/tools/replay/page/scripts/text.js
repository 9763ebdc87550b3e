// Numbers and words.

const formatNumber = new Intl.NumberFormat("en").format;
const range = (length) => Array.from({ length }, (_, index) => index);
const clamp = (low, value, high) => Math.max(low, Math.min(high, value));
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

function counted(number, noun) {
  return `${formatNumber(number)} ${number === 1 ? noun : `${noun}s`}`;
}

/** A rounded percentage, which is never rounded down to 0% or up to 100%. */
function percent(part, whole) {
  const rounded = Math.round((100 * part) / whole);
  if (rounded === 0 && part > 0) return "<1%";
  if (rounded === 100 && part < whole) return ">99%";
  return `${rounded}%`;
}

function describeWaste(slots, used, noun = "held slot", state = "empty") {
  if (slots === 0) return "no slots held";
  const wasted = slots - used;
  return `${formatNumber(wasted)} of ${counted(slots, noun)} ${state} (${percent(wasted, slots)})`;
}

/** A token's text, with a sign in place of a newline, a lone space or no text at all. */
function spelled(word) {
  if (word === "") return "◇";
  return word.replaceAll("\n", "↵").trim() || "␣";
}
