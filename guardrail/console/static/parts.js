// Choosing a part of a draft brings up its evidence, and adds no step to the history.

const findingOf = (part) => document.getElementById(part.hash.slice(1));
const piecesOf = (finding) => [...document.querySelectorAll(`.part[href="#${finding.id}"]`)];

export function chooseParts(reading) {
  const parts = [...reading.querySelectorAll(".part:not([tabindex])")];
  const chosen = () => reading.querySelector(".finding.chosen");

  function choose(finding) {
    for (const old of reading.querySelectorAll(".chosen")) old.classList.remove("chosen");
    if (!finding) return;
    for (const each of [finding, ...piecesOf(finding)]) each.classList.add("chosen");
    const fold = finding.closest("details");
    if (fold) fold.open = true;
    piecesOf(finding)[0]?.scrollIntoView({ block: "nearest" });
    const panel = finding.closest(".findings");
    panel.scrollTop = finding.offsetTop - Math.max(0, panel.clientHeight - finding.offsetHeight) / 4;
  }

  function backToDraft() {
    const [part] = piecesOf(chosen());
    choose(null);
    part?.focus();
  }

  function step(by) {
    const at = chosen() ? parts.indexOf(piecesOf(chosen())[0]) : Math.min(0, -by);
    const doubted = !chosen() && parts.find((part) => part.matches(".cut, .replaced, .doubtful"));
    const part = doubted || parts.at((at + by) % parts.length);
    choose(findingOf(part));
    part.focus();
  }

  function showMarks() {
    for (const box of reading.querySelectorAll("[name=wrong]")) {
      for (const piece of piecesOf(box.closest(".finding"))) {
        piece.classList.toggle("marked", box.checked);
      }
      if (box.checked) box.closest("details")?.setAttribute("open", "");
    }
  }

  reading.addEventListener("click", (event) => {
    const part = event.target.closest(".part");
    if (event.target.matches(".close")) backToDraft();
    if (!part) return;
    event.preventDefault();
    if (event.detail && !getSelection().isCollapsed) return; // words were selected, to be copied
    choose(findingOf(part));
    findingOf(part).focus({ preventScroll: true });
  });

  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("textarea, input:not([type=radio], [type=checkbox])");
    const isLast = reading === [...document.querySelectorAll(".reading")].at(-1);
    const isOurs = (event.target.closest(".reading") ?? (isLast && reading)) === reading;
    if (isTyping || !isOurs || event.ctrlKey || event.metaKey || event.altKey) return;
    const focused = event.target.matches(".part") && findingOf(event.target);
    const current = focused || event.target.closest(".finding") || chosen();
    if (event.key.toLowerCase() === "p" && parts.length) step(event.shiftKey ? -1 : 1);
    else if (event.key.toLowerCase() === "x") current?.querySelector("[name=wrong]")?.click();
    else if (event.key === "Escape" && chosen()) backToDraft();
  });

  reading.addEventListener("change", showMarks);
  showMarks();
}

// A link to a passage lights up the quoted sentences. If they are not found, all of it lights up.
export function showSource(link) {
  const flat = (element) => element?.textContent.trim().split(/\s+/).join(" ") ?? "";
  link.addEventListener("click", (event) => {
    for (const old of document.querySelectorAll(".quoted")) old.classList.remove("quoted");
    const quote = flat(link.closest("li").querySelector("q"));
    const sentences = document.querySelectorAll(`${link.hash} > span`);
    const quoted = [...sentences].filter((sentence) => quote.includes(flat(sentence)));
    if (!quoted.length) return;
    event.preventDefault();
    for (const sentence of quoted) sentence.classList.add("quoted");
    quoted[0].closest("details").open = true;
    quoted[0].scrollIntoView({ block: "center" });
  });
}
