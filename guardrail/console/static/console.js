// Every page works without this script. It adds the review queue's keys and the live replay.

function reviewByKeyboard(form) {
  document.querySelector(".queue [aria-current]")?.scrollIntoView({ block: "nearest" });
  scrollTo(0, 0);
  document.addEventListener("keydown", (event) => {
    const isTyping = event.target.matches("textarea, input:not([type=radio])");
    const isChord = event.ctrlKey || event.metaKey;
    if (event.isComposing || event.altKey) return;
    if (event.key === "Enter" && isChord && form.contains(event.target)) {
      event.preventDefault();
      form.querySelector("button").click();
    } else if (event.key === "Escape" && isTyping) {
      form.querySelector(":checked, [type=radio]").focus();
    } else if (!isTyping && !isChord && /^[a-z]$/i.test(event.key)) {
      // A key only chooses a verdict. Saving takes Enter, since a review cannot be undone.
      const control = document.querySelector(`[aria-keyshortcuts="${event.key}" i]`);
      if (!control) return;
      event.preventDefault();
      control.click();
      (control.value === "correct" ? form.elements.text : control).focus();
    }
  });
}

function replayAsYouGo(form) {
  const results = document.getElementById("replay");
  let isBusy = false;

  const address = () => `${form.getAttribute("action")}?${new URLSearchParams(new FormData(form))}`;

  // One request at a time, so that a dragged slider cannot pile up work on the server.
  async function replay() {
    if (isBusy) return;
    isBusy = results.ariaBusy = true;
    let shown;
    while (shown !== address()) {
      shown = address();
      const html = await fetch(shown).then((response) => response.text(), () => "");
      const fresh = new DOMParser().parseFromString(html, "text/html").getElementById("replay");
      if (!fresh) return location.assign(shown); // signed out, or the log is down: show why
      results.replaceChildren(...fresh.childNodes);
    }
    history.replaceState(null, "", shown);
    document.getElementById("announcement").textContent =
      document.getElementById("headline").textContent;
    isBusy = results.ariaBusy = false;
  }

  for (const slider of form.querySelectorAll("[type=range]")) {
    const field = slider.closest(".threshold").querySelector("[name]");
    slider.addEventListener("input", () => (field.value = slider.value));
    field.addEventListener("input", () => isNaN(field.value) || (slider.value = field.value));
  }
  form.addEventListener("input", (event) => event.target.type === "range" && replay());
  form.addEventListener("change", replay);
}

for (const [id, enhance] of [["verdict", reviewByKeyboard], ["thresholds", replayAsYouGo]]) {
  const form = document.getElementById(id);
  if (form) enhance(form);
}
