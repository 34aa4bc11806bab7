"""A step kind for tests, whose `does` field selects a behavior."""

import json
import os
import secrets
import socket
import time
from pathlib import Path
from typing import ClassVar

from samebits._pinned.common.errors import SamebitsError
from samebits._reproduce.engine.step import OUTPUT_DIRECTORY, OptionalReference, Step


class Probe(Step):
    does: str
    target: str = ""
    source: OptionalReference = None

    uses_all_cores: ClassVar[bool] = False

    def run(self, context):
        (OUTPUT_DIRECTORY / "result.txt").write_text(str(getattr(self, f"_{self.does}")(context)))
        return {}

    def _copy(self, context):
        return context.get_input_path("source").read_text().strip() + self.target

    def _connect(self, context):
        with socket.create_connection(("127.0.0.1", int(self.target)), timeout=5):
            return "connected"

    def _read(self, context):
        return Path(self.target).read_text()

    def _write(self, context):
        path = Path(self.target) if self.target else context.get_input_path("source")
        return path.write_text("changed")

    def _fail(self, context):
        raise SamebitsError("requested failure")

    def _link(self, context):
        (OUTPUT_DIRECTORY / "link").symlink_to(self.target)

    def _look(self, context):
        home = [path.name for path in Path.home().iterdir()]
        return json.dumps({"variables": dict(os.environ), "home": home, "input": str(context.get_input_path("source"))})

    def _linger(self, context):
        with Path(self.target).open("w") as stream:
            try:
                time.sleep(60)
            except SystemExit:
                stream.write("stopped")
                raise

    def _random(self, context):
        return secrets.token_hex()

    def _leak(self, context):
        leaks = {
            "folder": Path.cwd,
            "time-zone": lambda: time.strftime("%z"),
            "clock": lambda: time.time() > float(self.target.partition(" ")[2]),
            "locale": lambda: os.environ["LC_ALL"],
            "umask": lambda: os.umask(0),
            "user": os.getuid,
            "host-name": socket.gethostname,
            "stray-variables": lambda: hash("samebits"),
            "file-order": lambda: [path.name for path in context.get_input_paths("source")[0].parent.iterdir()],
            "threads": lambda: context.threads,
        }
        return leaks[self.target.partition(" ")[0]]()
