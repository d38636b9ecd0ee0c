// Every page works without scripts. Scripts keep typed text, and add shortcuts and live previews.

import { chooseParts } from "./parts.js";
import { replayAsYouGo } from "./replay.js";
import { review } from "./review.js";
import { keepTyping, settle, showUnsaved } from "./typing.js";

const ENHANCEMENTS = {
  "[data-address]": settle,
  "[data-keep]": keepTyping,
  "[data-unsaved]": showUnsaved,
  ".reading": chooseParts,
  "#verdict": review,
  "#thresholds": replayAsYouGo,
};

for (const [selector, enhance] of Object.entries(ENHANCEMENTS)) {
  document.querySelectorAll(selector).forEach((element) => enhance(element));
}
