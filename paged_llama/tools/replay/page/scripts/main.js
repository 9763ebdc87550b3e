// Drawing the whole page, and starting it.

/** The parts that measure elements come last, because each measurement forces a layout. */
function draw() {
  document.documentElement.style.colorScheme = view.theme ?? "";
  drawSlider();
  drawSequences();
  drawPaged();
  drawNaive();
  drawStory();
  if (sequences.length > 0) revealWhatIsNamed();
}

function drawPaged() {
  const marks = markedBlocks();
  if (sequences.length === 0) {
    drawPool([], marks); // every request was refused
    return;
  }
  const index = chosenSequence();
  const table = tableOf(index);
  drawTable(index, table, marks);
  drawAddress(index);
  drawText(index);
  drawPool(table, marks);
}

function revealWhatIsNamed() {
  reveal(byId("sequences"), sequenceButtons[chosenSequence()]);
  revealEndOfAnswer();
  revealInTable();
  revealInPool();
  drawAfterScrolling();
}

function drawAfterScrolling() {
  drawArrows();
  drawRangeInView();
}

function show() {
  draw();
  writeLink();
}

/** Fits the page to the window, and draws it. */
function layOut() {
  // A phone shows one panel at a time, and the pool can be measured only while it is on show.
  document.body.dataset.view = "pool";
  drawSequences(); // first, as the pool gets the height that is left
  layOutMarks();
  layOutPool();
  document.body.dataset.view = view.panel;
  layOutSlab();
  for (const tab of byId("views").children) tab.ariaPressed = String(tab.value === view.panel);
  draw();
}

/** Shows the view that the URL names, and rewrites the URL to match what is shown. */
function openLink() {
  readLink();
  layOut();
  if (location.hash) writeLink();
}

function connectButtons() {
  byId("slider").max = lastFrame;
  byId("slider").oninput = (event) => goTo(Number(event.target.value));
  byId("previous").onclick = () => goToEvent(-1);
  byId("back").onclick = () => goTo(view.frame - 1);
  byId("play").onclick = playOrPause;
  byId("forward").onclick = () => goTo(view.frame + 1);
  byId("next").onclick = () => goToEvent(1);
  byId("more").onclick = showMoreEvents;
  byId("explain").onclick = () => openGlossary();
  byId("close").onclick = () => byId("glossary").close();
  byId("theme").onclick = switchTheme;
  for (const tab of byId("views").children) tab.onclick = () => switchPanel(tab.value);
}

function connectPage() {
  // Pause on the press. By the time of the click, a new frame may have replaced the element.
  for (const id of ["events", "logical", "pool"]) byId(id).onpointerdown = pause;
  for (const id of ["logical", "pool"]) byId(id).onscroll = drawAfterScrolling;
  document.addEventListener("mousedown", (event) => {
    // A clicked button does not keep the focus, so that Space goes on playing and pausing.
    if (!event.target.closest("button")) return;
    event.preventDefault();
    document.activeElement.blur();
  });
  document.addEventListener("click", (event) => {
    const word = event.target.closest("[data-term]");
    if (word) openGlossary(word.dataset.term);
  });
  document.addEventListener("keydown", onKey);
  window.addEventListener("resize", layOut);
  window.addEventListener("hashchange", openLink);
}

if (slidingWindow !== null) byId("window").append(...describeWindow());
setUpSequences();
setUpPool();
setUpNaive();
setUpGlossary();
connectButtons();
connectPage();
openLink();
