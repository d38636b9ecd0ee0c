// What if: replay the traffic as a threshold is moved.

import { fetchElement } from "./fetching.js";

export function replayAsYouGo(form) {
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
      const fresh = await fetchElement(shown, "replay");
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
