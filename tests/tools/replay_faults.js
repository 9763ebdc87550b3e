// Runs in the page: goes through every frame, and returns what is wrong with any of them.
// Each frame is checked as it comes, and then with one of its running sequences followed.
() => {
  const faults = new Map();
  const all = (selector) => [...document.querySelectorAll(selector)];
  const shown = (selector) => all(selector).filter((target) => target.checkVisibility());
  const rect = (target) => target.getBoundingClientRect();

  function check(holds, fault) {
    if (!holds && !faults.has(fault)) faults.set(fault, `${fault}: #${currentLink()}`);
  }

  function within(inner, outer) {
    const slack = 1.5;
    const fitsDown = inner.top >= outer.top - slack && inner.bottom <= outer.bottom + slack;
    return fitsDown && inner.left >= outer.left - slack && inner.right <= outer.right + slack;
  }

  /** Inside the window, and inside everything that could cut it off. */
  function isSeen(target) {
    const own = rect(target);
    for (let box = target.parentElement; box; box = box.parentElement) {
      const cuts = getComputedStyle(box).overflow !== "visible" || box.matches(".card");
      if (cuts && !within(own, rect(box))) return false;
    }
    return target.checkVisibility() && within(own, new DOMRect(0, 0, innerWidth, innerHeight));
  }

  /** A click on its middle would reach it. */
  function isClickable(target) {
    const { x, y, width, height } = rect(target);
    return target.contains(document.elementFromPoint(x + width / 2, y + height / 2));
  }

  function checkWindow() {
    const root = document.documentElement;
    check(root.scrollHeight <= innerHeight && root.scrollWidth <= innerWidth, "page scrolls");
    const fixtures = all("#controls > button, #slider, #step, #meaning, #picture");
    check(fixtures.every(isSeen), "controls hidden");
    const lines = shown("#events li, #more, #address, #window, #queue, #left-out");
    check(lines.every(isSeen), "text cut off");
    for (const box of shown("#events, #meaning, #work, #address, .users, main :is(h2, h3)")) {
      const over = Math.max(box.scrollHeight - box.clientHeight, box.scrollWidth - box.clientWidth);
      check(over <= 1, `${box.id || box.className || box.tagName} overflows`);
    }
  }

  function checkEvents() {
    const [first] = shown("#events li");
    const events = currentEvents();
    if (events.some(({ kind }) => kind === "preempted")) {
      check(first.querySelector(".kind.preempted"), "a preemption is not the first event");
    } else if (events.some(({ seq }) => seq === chosenSequence())) {
      const name = first.querySelector(".chip")?.textContent;
      check(!name || name === byId("chosen").textContent, "own events come later");
    }
    const explained = document.querySelector("#events .explained");
    const name = explained?.querySelector(".chip")?.textContent;
    check(!name || name === byId("chosen").textContent, "another sequence is explained");
    if (view.followed === null && events.length > 0) check(explained === first, "none explained");
    check(all("#sequences .chosen").every(isSeen), "the chosen sequence's button is hidden");
  }

  function checkTokens(tokens, box) {
    for (const token of tokens) {
      const { width, height } = rect(token);
      check(width >= 7 && height >= 12 && token.textContent.trim(), `a token in ${box.id} is tiny`);
      check(within(rect(token), rect(token.closest(".strip"))), `a token in ${box.id} is cut off`);
    }
  }

  /** Rows are left out only behind a marker. */
  function checkFolds(box) {
    for (const row of box.querySelectorAll(":scope > [hidden]")) {
      check(row.previousSibling.matches("[hidden], .skipped"), "skipped rows are not marked");
    }
  }

  function checkPool() {
    const blocks = all("#pool .row, #pool .tile");
    check(numBlocks > 40 || blocks.every(isSeen), "small pool cut off");
    const text = shown("#events li, #address").map((line) => line.textContent);
    const physical = text.join(" ").replace(/logical block \d+/g, "");
    for (const [, numbers] of physical.matchAll(/blocks? (\d+(?:, \d+)*)/g)) {
      for (const block of numbers.split(", ").map((number) => blocks[number])) {
        check(isSeen(block) && isClickable(block), "a block that the text names is hidden");
      }
    }
    const changed = currentEvents().flatMap((event) => event.blocks);
    for (const [number, block] of blocks.entries()) {
      check(block.matches(".marked") === changed.includes(number), "wrong marks");
      const { holders } = blockAt(number);
      if (holders.length < 2 || !block.checkVisibility()) continue;
      const label = block.querySelector(".count") ?? block.lastChild;
      check(label.textContent === `×${holders.length}`, "wrong reference count");
      check(within(rect(label), rect(block)), "a reference count is cut off");
    }
    checkFolds(byId("pool"));
    checkTokens(shown("#pool .token"), byId("pool"));
  }

  function checkTable() {
    checkFolds(byId("logical"));
    check(all("#logical .sink").every(isSeen), "a sink is hidden");
    check(all("#logical .hole.marked .entry").every(isSeen), "the new hole is hidden");
    if (tableRows.length === 0) return;
    const entry = tableRows[addressedToken().logical]?.querySelector(".entry");
    check(!entry || isSeen(entry), "the addressed entry is hidden");
  }

  function checkWords() {
    const { computed } = sequenceAt(chosenSequence());
    if (computed === 0) return;
    const picked = shown("#logical .picked");
    check(picked.length === 1 && isSeen(picked[0]), "the addressed token is hidden");
    const positions = all("#logical .token").map((token) => Number(token.dataset.position));
    check(`${positions}` === `${range(computed)}`, "a position is missing");
    const tokens = shown("#logical .token");
    checkTokens(tokens, byId("logical"));
    const token = tokens[(7 * view.frame) % tokens.length];
    reveal(byId("logical"), token);
    check(isClickable(token), "a token cannot be clicked");
    token.click();
    const address = byId("address").textContent;
    check(address.includes(`position ${token.dataset.position}:`), "wrong pick");
    checkWindow();
  }

  function checkView() {
    checkWindow();
    checkEvents();
    checkTable();
    if (byId("pool").checkVisibility()) checkPool();
  }

  function checkPanel(panel) {
    document.querySelector(`#views [value="${panel}"]`).click();
    const places = new Set();
    for (const frame of frames.keys()) {
      setFollowed(null);
      goTo(frame);
      checkView();
      places.add(`${rect(byId("pool")).top} ${rect(byId("play")).top}`);
      const { running } = queuesAt();
      if (running.length === 0) continue;
      follow(running[frame % running.length]);
      checkView();
      if (byId("text").checkVisibility()) checkWords();
    }
    check(places.size === 1, "stepping moves things");
  }

  function checkMarks() {
    const marks = all("#marks button").map(rect);
    marks.sort((one, other) => one.left - other.left);
    check(marks.length > 1 && marks.every((mark) => mark.width >= 23.9), "small marks");
    const overlaps = (mark, place) => place > 0 && mark.left < marks[place - 1].right;
    check(!marks.some(overlaps), "marks overlap");
  }

  const isPhone = byId("views").checkVisibility();
  for (const panel of isPhone ? ["pool", "sequence"] : ["pool"]) checkPanel(panel);
  checkMarks();
  goTo(1);
  const sizes = shown("main *").map((target) => parseFloat(getComputedStyle(target).fontSize));
  check(!sizes.some((size) => size > 0 && size < 12), "small text");
  return [...faults.values()];
}
