// The kinds of event, the most important first. `note` is the label on the event's blocks.

const KINDS = {
  preempted: {
    sign: "!",
    note: "freed",
    meaning:
      "When room runs out, a sequence gives up its blocks and waits. It keeps its tokens, and " +
      "later recomputes what it lost.",
  },
  refused: {
    sign: "⊘",
    meaning: "A request that could not be answered even alone in the pool never joins the queue.",
  },
  stopped: {
    sign: "■",
    meaning: "Ctrl-C or an error ended the run early. The page has the steps up to then.",
  },
  copied: {
    sign: "»",
    note: "copy",
    meaning:
      "Copy-on-write: a sequence gets its own copy of a shared block before it writes there, so " +
      "the others see no change.",
  },
  shared: {
    sign: "=",
    meaning:
      "Sequences that begin alike point to the same physical blocks. Their reference counts go " +
      "up, and no data moves.",
  },
  reused: {
    sign: "~",
    meaning:
      "A freed block keeps its contents until it is taken again, so the prefix cache can still " +
      "find it.",
  },
  rejected: {
    sign: "✗",
    note: "freed",
    meaning:
      "A wrong guess voids those after it. Later tokens overwrite their slots, and a block with " +
      "nothing else in it goes back.",
  },
  accepted: {
    sign: "✓",
    note: "kept",
    meaning:
      "The model chose the very tokens that were guessed, so one step has done the work of " +
      "several.",
  },
  slid: {
    sign: "→",
    note: "slid",
    meaning:
      "Tokens see only the first blocks (the sinks) and the latest. A block between them goes " +
      "back, and leaves a hole in the table.",
  },
  freed: {
    sign: "−",
    note: "freed",
    meaning:
      "A finished sequence lets go of its blocks. A block is free once no block table points to " +
      "it.",
  },
  guessed: {
    sign: "?",
    note: "guess",
    meaning:
      "Speculation: tokens that followed these words earlier are computed in the same step, on " +
      "the chance that they come next.",
  },
  allocated: {
    sign: "+",
    note: "new",
    meaning:
      "A sequence takes a block only when it has a token and no slot for it. Any free block " +
      "will do.",
  },
};

/** A copy of some events or marks, in the order of KINDS. The sort is stable. */
function byImportance(events) {
  const rank = ({ kind }) => Object.keys(KINDS).indexOf(kind);
  return events.toSorted((one, other) => rank(one) - rank(other));
}

function kindBadge(kind) {
  return element("span", `kind ${kind}`, `${KINDS[kind].sign} ${kind}`);
}
