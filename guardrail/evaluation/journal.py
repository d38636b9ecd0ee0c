"""The output file of a run. Rows are appended as they finish, so an interruption loses none."""

import json
import os
from pathlib import Path
from typing import Any

from guardrail.base.errors import InputError


class Journal:
    """A JSON Lines file in which each row that needed model calls has a `resume_key`.

    The key begins with `setup`, a digest of the model and detectors that were used. The file holds
    withheld drafts, so like the audit log it is for its owner alone.
    """

    def __init__(self, path: Path, setup: str, data: Path | None = None) -> None:
        check_out(path, data)
        self.path, self._setup = path.resolve(), setup
        self._paid: dict[str, int] = {}
        self._offsets: dict[int, int] = {}
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(mode=0o600)
            end = self._index()
            path.chmod(0o600)
            self._file = path.open("a+b")
        except OSError as error:
            raise InputError(f"cannot write {path}: {error.strerror}") from None
        self._file.truncate(end if self._paid else 0)
        if self._paid and self._line(end - 1) != b"\n":
            self._file.write(b"\n")

    def saved(self, key: str) -> dict[str, Any]:
        """What an earlier run wrote for this row, if anything."""
        offset = self._paid.get(f"{self._setup}-{key}")
        return {} if offset is None else dict(json.loads(self._line(offset)))

    def append(self, number: int, document: dict[str, Any], key: str | None) -> None:
        """Write the row that has this place in the data. Without a key, a later run replaces it."""
        if key:
            document = {**document, "resume_key": f"{self._setup}-{key}"}
        line = json.dumps(document).encode() + b"\n"
        offset = self._paid.pop(document.get("resume_key", ""), None)
        if offset is None or self._line(offset) != line:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(line)
            self._file.flush()
        self._offsets[number] = offset

    def finish(self) -> None:
        """Rewrite the file in the data's order. Saved rows that this run did not use come last."""
        ordered = self.path.with_name(f"{self.path.name}.{os.getpid()}.tmp")
        ordered.touch(mode=0o600)
        offsets = (offset for _, offset in sorted(self._offsets.items()))
        with ordered.open("wb") as file:
            file.writelines(map(self._line, (*offsets, *self._paid.values())))
            file.flush()
            os.fsync(file.fileno())
        self.close()
        ordered.replace(self.path)

    def close(self) -> None:
        self._file.close()

    def _line(self, offset: int) -> bytes:
        self._file.seek(offset)
        return self._file.readline()

    def _index(self) -> int:
        """Find the rows that were paid for, and return the offset at which the whole rows end."""
        offset = 0
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                except ValueError:
                    if line.startswith(b'{"id"') and not line.endswith(b"\n"):
                        break  # a write was cut short here
                    row = None
                if line.strip() and not (isinstance(row, dict) and {"action", "signals"} <= {*row}):
                    raise InputError(
                        f"{self.path}:{number} is not a row that an evaluation wrote, so the file "
                        "is left as it is. Choose another --out."
                    )
                if key := row and row.get("resume_key"):
                    if not key.startswith(self._setup):
                        raise InputError(
                            f"{self.path} holds calls made with another model, other detectors or "
                            "another calibration. Choose another --out, or rescore it as the data."
                        )
                    self._paid[key] = offset
                offset += len(line)
        return offset


def check_out(out: Path, data: Path | None) -> None:
    if out.exists() and (not out.is_file() or (data and out.samefile(data))):
        raise InputError(f"{out} is the data itself, or no plain file. Choose another --out.")
