// What is typed into a form stays in this tab, under its decision's id, until it is saved.

const isTick = (field) => field.type === "radio" || field.type === "checkbox";
const KEPT = ["verdict", "correct", "text", "note", "wrong"];

function fieldsOf(form) {
  return [...form.elements].filter((field) => KEPT.includes(field.name));
}

function keep(form) {
  const given = fieldsOf(form).filter((field) => (isTick(field) ? field.checked : true));
  const pairs = given.map((field) => [field.name, field.value]);
  sessionStorage.setItem(form.dataset.keep, new URLSearchParams(pairs));
}

function putBack(form, kept) {
  for (const field of fieldsOf(form)) {
    if (isTick(field)) field.checked = kept.has(field.name, field.value);
    else field.value = kept.get(field.name) ?? field.value;
  }
}

const keptFor = (key) => new URLSearchParams(sessionStorage.getItem(key) ?? "");

export function keepTyping(form) {
  form.autocomplete = "off"; // the browser's own copy may be older than ours
  const kept = keptFor(form.dataset.keep);
  if ("returned" in form.dataset) keep(form);
  else if (kept.size) putBack(form, kept);
  document.addEventListener("input", (event) => event.target.form === form && keep(form));

  // The second click of a double click may land on the next draft's page.
  form.addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.matches("button")) event.preventDefault();
  });
}

// Someone else resolved the draft first. What was typed for it can still be read and copied.
export function showUnsaved(section) {
  const kept = keptFor(section.dataset.unsaved);
  for (const box of section.querySelectorAll("textarea")) {
    const text = kept.get(box.dataset.field)?.trim();
    if (box.value || !text || text === box.dataset.draft?.trim()) continue;
    box.value = text;
    section.hidden = box.parentElement.hidden = false;
  }
}

// A page gives the address to reload it from, so that no form is sent, or forgotten, twice.
export function settle(marker) {
  for (const key of marker.dataset.forget.split(" ")) sessionStorage.removeItem(key);
  history.replaceState(null, "", marker.dataset.address + location.hash);
  addEventListener("pageshow", (event) => event.persisted && location.reload());
}
