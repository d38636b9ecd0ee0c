// The forms for verdicts and labels: their keys, the claim on a draft, and "Release the rest".

import { fetchElement } from "./fetching.js";

const RENEW_MS = 30_000;
const OWN_ENTER = "textarea, button, summary, a:not(.part)";

export function queue(list) {
  list.scrollTop = (list.querySelector("[aria-current]")?.offsetTop ?? 0) - list.clientHeight / 2;
  keepHold();
}

export function verdict(form) {
  showEdit(form);
  previewRest(form);
}

// Marking a part that is still in the answer says that the answer is wrong.
export function label(form) {
  document.addEventListener("input", ({ target }) => {
    const isInAnswer = target.name === "wrong" && !target.closest(".cut, .replaced");
    if (isInAnswer && target.checked) form.elements.correct.value = "false";
  }, { capture: true });
}

export function byKeyboard(form) {
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("textarea, input:not([type=radio], [type=checkbox])");
    const isChord = event.ctrlKey || event.metaKey;
    if (event.isComposing || event.altKey) return;
    if (event.key === "Enter" && event.repeat && !event.target.matches("textarea")) {
      event.preventDefault(); // a key that is held down saves one draft, not the queue
    } else if (event.key === "Enter" && (isChord || !event.target.matches(OWN_ENTER))) {
      event.preventDefault();
      form.requestSubmit();
    } else if (event.key === "Escape" && isTyping) {
      (form.querySelector("[type=radio]:checked") ?? form.querySelector("[type=radio]")).focus();
    } else if (!isTyping && !isChord && !event.repeat && /^[a-z]$/i.test(event.key)) {
      const control = document.querySelector(`[aria-keyshortcuts="${event.key}" i]`);
      if (!control) return;
      event.preventDefault();
      control.click();
      (control.value === "correct" ? form.elements.text : control).focus();
      // A label can be changed later, so its key saves it. A verdict is final, and takes Enter.
      if (control.name === "correct") form.requestSubmit();
    }
  });
}

// Refetching the page renews the claim, and shows whether someone else has resolved the draft.
function keepHold() {
  let timer = null;
  async function renew() {
    timer = null;
    const fresh = await fetchElement(location.href, "standing");
    if (fresh) document.getElementById("standing").replaceChildren(...fresh.childNodes);
  }
  for (const sign of ["keydown", "pointerdown", "scroll"]) {
    addEventListener(sign, () => (timer ??= setTimeout(renew, RENEW_MS)));
  }
}

// An edit stays in sight under any verdict.
function showEdit(form) {
  const box = form.elements.text;
  const show = () => box.parentElement.classList.toggle("edited", box.value !== box.defaultValue);
  if ("returned" in form.dataset) return;
  box.addEventListener("input", show);
  show();
}

function previewRest(form) {
  const preview = document.getElementById("rest");

  function address() {
    const url = new URL(preview.dataset.from, location);
    for (const span of new FormData(form).getAll("wrong")) url.searchParams.append("wrong", span);
    return url.href;
  }

  async function show() {
    if (!preview || form.elements.verdict.value !== "trim") return;
    const asked = address();
    const fresh = await fetchElement(asked, "rest");
    if (asked === address()) preview.replaceChildren(...(fresh?.childNodes ?? []));
  }

  // This runs before the form is kept, so the verdict that it chooses is kept too.
  form.addEventListener("input", ({ target }) => {
    const verdict = form.elements.verdict;
    const isFirstMark = target.name === "wrong" && target.checked;
    if (isFirstMark && ["", "approve"].includes(verdict.value)) verdict.value = "trim";
    if (["wrong", "verdict"].includes(target.name)) show();
  });
  show();
}
