// The glossary. Its fixed entries are in glossary.html.

function setUpGlossary() {
  for (const [kind, { meaning }] of Object.entries(KINDS).reverse()) {
    byId("terms").append(element("dt", "", kindBadge(kind)), element("dd", "", meaning));
  }
}

/** Opens the glossary, at an entry if one is named. */
function openGlossary(term = null) {
  const glossary = byId("glossary");
  pause();
  if (!glossary.open) glossary.showModal();
  for (const part of byId("terms").children) part.classList.remove("asked");
  glossary.scrollTop = 0;
  if (term === null) return;
  const heading = byId(`term-${term}`);
  const definition = heading.nextElementSibling;
  heading.classList.add("asked");
  definition.classList.add("asked");
  reveal(glossary, definition);
}
