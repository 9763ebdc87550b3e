// The chosen sequence: its logical blocks, its block table, and its text.

let tableRows = []; // an element for each logical block

function drawTable(index, table, marks) {
  tableRows = table.map((number, logical) => tableRow(index, logical, number, marks));
  byId("chosen").replaceChildren(chip(index));
  byId("logical").replaceChildren(...(table.length > 0 ? tableRows : [noTable(index)]));
}

function noTable(index) {
  const { status } = sequenceAt(index);
  const state = status === "unforked" ? "has not been forked yet" : `is ${status}`;
  const sentence = element("p", "", `${sequences[index].name} ${state}, so it holds no blocks.`);
  if (status === "preempted") sentence.append(...resumptionSentence(index));
  return sentence;
}

function tableRow(index, logical, number, marks) {
  const start = logical * blockSize;
  const lastPosition = start + blockSize - 1;
  const label = element("span", "number", logical);
  if (isSink(logical)) label.append(element("b", "sink", "sink"));
  label.append(element("small", "positions", `${start}–${lastPosition}`));

  // A hole shows the tokens whose keys and values have gone.
  const block = number === HOLE ? { filled: blockSize, pending: 0 } : blockAt(number);
  const words = strip({ ...block, index, start, freshFrom: firstWritten(index) });
  const entry = element("span", "entry", number ?? "hole");
  const row = element("div", "row", label, words, entry);
  if (number === HOLE) {
    row.classList.add("hole");
    row.classList.toggle("marked", isNewHole(index, logical));
    row.onclick = (event) => pickToken(clickedPosition(event, lastPosition));
  } else {
    row.classList.add(statusOfBlock(block));
    row.classList.toggle("marked", marks.has(number));
    row.onclick = (event) => pickBlock(number, clickedPosition(event, lastPosition));
  }
  return paint(row, index);
}

/** Scrolls to the addressed token. If nothing is picked, also to the sinks and changed rows. */
function revealInTable() {
  const box = byId("logical");
  const { position, logical } = addressedToken();
  const isInTable = view.block === null && logical in tableRows;
  const wanted = isInTable ? [logical] : [];
  if (!hasPick()) {
    const rowsWith = (selector) =>
      range(tableRows.length).filter((row) => tableRows[row].matches(selector));
    wanted.push(...rowsWith(":has(.sink)"));
    wanted.push(...rowsWith(".marked, :has(.accepted, .rejected)").reverse());
  }
  showRows(box, tableRows, wanted, nameBlocks);
  if (!isInTable) return;
  const slot = highlightToken(tableRows[logical], position);
  if (slot?.checkVisibility()) reveal(box, slot); // a row may be taller than its box
}

function drawText(index) {
  const { words, prompt, promptTokens } = sequences[index];
  const { tokens, guesses } = sequenceAt(index);
  const answer = words.slice(promptTokens, tokens - guesses.length).join("");
  const hasChatTemplate = words.slice(0, promptTokens).join("").trim() !== prompt;
  const separator = hasChatTemplate && answer ? "\n" : "";
  byId("text").replaceChildren(prompt, separator, bold(answer));
}

function revealEndOfAnswer() {
  const box = byId("text");
  const hasAnswer = box.querySelector("b").textContent !== "";
  box.scrollTop = hasAnswer ? box.scrollHeight : 0;
}
