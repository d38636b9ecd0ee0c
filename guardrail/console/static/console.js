// Every page works without scripts. Scripts keep typed text, and add shortcuts and live previews.

import { chooseParts, showSource } from "./parts.js";
import { replayAsYouGo } from "./replay.js";
import { byKeyboard, label, queue, verdict } from "./review.js";
import { keepTyping, settle, showUnsaved } from "./typing.js";

const ENHANCEMENTS = {
  "[data-address]": settle,
  "[data-keep]": keepTyping,
  "[data-unsaved]": showUnsaved,
  ".reading": chooseParts,
  "a.source": showSource,
  "#verdict, #label": byKeyboard,
  "#verdict": verdict,
  "#label": label,
  ".queue": queue,
  "#thresholds": replayAsYouGo,
};

for (const [selector, enhance] of Object.entries(ENHANCEMENTS)) {
  document.querySelectorAll(selector).forEach((element) => enhance(element));
}
