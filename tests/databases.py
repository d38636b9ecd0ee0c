"""A migrated SQLite log, to copy wherever a test would spend most of its time making one."""

import os
import shutil
from contextlib import suppress
from tempfile import NamedTemporaryFile

from guardrail.audit.storage.database import Database


def migrated(file):
    database = Database(f"sqlite:///{file}", timeout=60, create=True)
    with database.reading():
        pass
    database.close()
    return file


def start_new_logs_from(template, monkeypatch):
    create_file = Database._create_file

    def copy_template(database, file):
        if database._create:
            # A link appears whole and replaces nothing. Any failure is the log's own to report.
            with suppress(OSError), NamedTemporaryFile(dir=template.parent) as copy:
                shutil.copyfile(template, copy.name)
                os.link(copy.name, file)
        create_file(database, file)

    monkeypatch.setattr(Database, "_create_file", copy_template)
