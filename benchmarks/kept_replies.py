"""A judge whose replies are kept in a file, so that a benchmark replays with no model."""

import hashlib
import json
from pathlib import Path

from guardrail import Answer, Model, ModelError, Request


class KeptReplies:
    """A kept reply fits only its exact prompt. Any other goes to ``model``, and is then kept."""

    name = "judge"

    def __init__(self, file: Path, model: Model | None = None) -> None:
        self._file, self._model = file, model
        lines = file.read_text(encoding="utf-8").splitlines() if file.exists() else []
        self._replies = {each["prompt"]: each["reply"] for each in map(json.loads, lines)}

    async def generate(self, request: Request) -> Answer:
        key = hashlib.sha256(json.dumps(request.messages).encode()).hexdigest()[:16]
        if key in self._replies:
            return Answer(self._replies[key])
        if self._model is None:
            raise ModelError("no reply to this prompt is kept")
        answer = await self._model.generate(request)
        self._replies[key] = answer.text
        self._file.parent.mkdir(parents=True, exist_ok=True)
        with self._file.open("a", encoding="utf-8") as file:
            print(json.dumps({"prompt": key, "reply": answer.text}, ensure_ascii=False), file=file)
        return answer
