"""The output file of a run. Rows are appended as they finish, so an interruption loses none."""

from __future__ import annotations

import json
import os
from array import array
from pathlib import Path
from typing import Any

from guardrail.base.errors import InputError


class Journal:
    """A JSON Lines file in which each row that needed model calls has a `resume_key`.

    The key begins with `setup`, a digest of the model and detectors that were used.
    """

    def __init__(self, path: Path, setup: str) -> None:
        self.path = path
        self._setup = setup
        self._paid: dict[str, int] = {}
        self._offsets = array("q")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)  # it holds withheld drafts, as the audit log does
            self._file = path.open("a+b")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        try:
            self._index()
        except BaseException:
            self.close()
            raise

    def saved(self, key: str) -> dict[str, Any]:
        """What an earlier run wrote for this row, if anything."""
        offset = self._paid.get(f"{self._setup}-{key}")
        return {} if offset is None else dict(json.loads(self._line(offset)))

    def append(self, document: dict[str, Any], key: str | None) -> int:
        """Write a row, and return its byte offset in the file."""
        if key:
            document = {**document, "resume_key": f"{self._setup}-{key}"}
        line = json.dumps(document).encode() + b"\n"
        offset = self._paid.pop(document.get("resume_key", ""), None)
        if offset is None or self._line(offset) != line:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
        return offset

    def place(self, offset: int) -> None:
        """Make the row at `offset` the next of the finished file."""
        self._offsets.append(offset)

    def finish(self) -> None:
        """Rewrite the file in the data's order. Saved rows that this run did not use come last."""
        ordered = self.path.with_name(f"{self.path.name}.{os.getpid()}.tmp")
        ordered.touch(mode=0o600)
        with ordered.open("wb") as file:
            file.writelines(map(self._line, self._offsets))
            file.writelines(map(self._line, self._paid.values()))
            file.flush()
            os.fsync(file.fileno())
        self.close()
        ordered.replace(self.path)

    def close(self) -> None:
        self._file.close()

    def _line(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _index(self) -> None:
        offset = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            result = _result(line)
            if result is None and line.startswith(b'{"id"') and _is_torn(line):
                break
            if result is None and line.strip():
                raise InputError(
                    f"{self.path}:{number} is not a row that an evaluation wrote, so the file "
                    "is left as it is. Choose another --out."
                )
            if result and (key := result.get("resume_key")):
                if not key.startswith(self._setup):
                    raise InputError(
                        f"{self.path} holds calls made with another model, other detectors or "
                        "another calibration. Choose another --out, or rescore it as the data."
                    )
                self._paid[key] = offset
            offset += len(line)
        self._file.truncate(offset if self._paid else 0)
        if self._paid and self._line(offset - 1) != b"\n":
            self._file.write(b"\n")


def _result(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and {"action", "signals"} <= row.keys() else None


def _is_torn(line: bytes) -> bool:
    """Whether a write was cut short here."""
    try:
        json.loads(line)
    except ValueError:
        return not line.endswith(b"\n")
    return False
