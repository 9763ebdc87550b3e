// The row of buttons that choose a sequence, and the queue of those that wait.

// Sorted by request, so that a fork stands beside its parent although it was recorded later.
const sequenceOrder = range(sequences.length).sort(
  (one, other) => sequences[one].request - sequences[other].request,
);
const sequenceButtons = range(sequences.length).map(sequenceButton);

function sequenceButton(index) {
  const prompt = element("small", "", sequences[index].prompt);
  const button = element("button", "", chip(index), element("span", "status"), prompt);
  button.onclick = () => follow(index === view.followed ? null : index);
  return button;
}

function setUpSequences() {
  for (const index of sequenceOrder) byId("sequences").append(sequenceButtons[index]);
  byId("sequences").className = sequences.length <= 12 ? "few" : "many";
}

function drawSequences() {
  for (const [index, button] of sequenceButtons.entries()) {
    const { name, prompt } = sequences[index];
    const { status } = sequenceAt(index);
    button.classList.toggle("chosen", index === chosenSequence());
    button.ariaPressed = String(index === view.followed);
    if (button.dataset.status === status) continue; // there may be thousands
    button.dataset.status = status;
    button.querySelector(".status").textContent = status === "unforked" ? "not forked" : status;
    button.title = `${name}, ${status}: ${prompt}`;
  }

  const { waiting, numWaiting } = queuesAt();
  const queue = numWaiting > 0 ? chips(waiting, numWaiting) : [" none"];
  byId("queue").replaceChildren("Waiting:", ...queue);
}
