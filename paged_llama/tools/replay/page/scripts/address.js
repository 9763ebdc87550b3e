// The line that translates one token's position to a physical block and an offset.
// For a hole or a block that is in no table, the line says why there is no translation.

const GUESS_PREFIXES = { guess: "The guess ", accepted: "Accepted ", rejected: "Rejected " };

function drawAddress(index) {
  byId("address").replaceChildren(...describeAddress(index));
}

function describeAddress(index) {
  const { position, logical, block } = addressedToken();
  if (view.block !== null) return describeBlock(index, blockAt(view.block));
  if (position < 0) return [];
  const quotient = arithmetic(position, "//", logical);
  const lookUp = [...describeToken(index, position), ": logical block ", quotient, " → "];
  if (block === HOLE) return [...lookUp, ...describeHole(index, logical)];
  const remainder = arithmetic(position, "%", position % blockSize);
  return [...lookUp, "physical block ", bold(block), ", offset ", remainder];
}

function arithmetic(position, operator, result) {
  return element("span", "sum", `${position} ${operator} ${blockSize} = `, bold(result));
}

function describeToken(index, position) {
  const prefix = GUESS_PREFIXES[guessStatusAt(index, position)] ?? "";
  const word = element("q", "", spelled(wordAt(index, position)));
  return [prefix, word, " at ", glossaryLink("position", "position"), ` ${position}`];
}

function describeHole(index, logical) {
  const { block, frame } = originOfHole(index, logical);
  const hole = glossaryLink("hole", "hole");
  return ["a ", hole, ". Block ", bold(block), " went back in ", frameLink(frame, index), "."];
}

/** Describes a physical block that is in no table, or that holds no token. */
function describeBlock(index, { number, filled, holders }) {
  if (filled > 0) {
    const token = describeToken(index, view.position);
    const cached = glossaryLink("cache", "free, but cached");
    const place = [" is still in physical block ", bold(number)];
    return [...token, ...place, ", which is in no table: ", cached, "."];
  }
  const state = holders.length > 0 ? "held, but no token is in it yet" : "free, and not cached";
  return ["Physical block ", bold(number), ` is ${state}.`];
}
