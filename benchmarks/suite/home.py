"""The folder that holds the peers' environments and the input. A folder there is used only once it is whole."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

PEERS = {
    "spark": ["pyspark==4.3.0"],
    "bytewax": ["bytewax==0.21.1", "orjson==3.13.0", "pyarrow==27.0.0"],
}
SEED = 0


class Home:
    def __init__(self, folder, scale, peers=PEERS):
        self.folder, self.scale, self.peers = Path(folder).resolve(), scale, peers
        self.folder.mkdir(parents=True, exist_ok=True)

    def python(self, engine):
        """The interpreter that runs an engine. A peer is installed unless it is there at the pinned versions."""
        if engine not in self.peers:
            return sys.executable
        if engine == "spark" and not (shutil.which("java") or os.environ.get("JAVA_HOME")):
            sys.exit("Spark needs Java 17. Install it, or leave spark out of --engines.")
        folder, pins = self.folder / "environments" / engine, " ".join(self.peers[engine])
        python, ready = folder / "bin" / "python", folder / "ready"
        if not ready.exists() or ready.read_text() != pins:
            print(f"installing {pins}", file=sys.stderr)
            subprocess.run([sys.executable, "-m", "venv", folder], check=True)
            pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            subprocess.run([*pip, *self.peers[engine]], check=True)
            ready.write_text(pins)
        return str(python)

    def input(self, wanted):
        """The folder of an `Input`'s files, which are written on first use."""
        whole = self.folder / f"input-{self.scale:g}" / wanted.name
        if not whole.exists():
            print(f"writing the input of {wanted.name}", file=sys.stderr)
            partial = whole.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            (partial / "in").mkdir(parents=True)
            wanted.write(partial / "in", np.random.default_rng(SEED), self.scale)
            files, now = files_below(partial), time.time()
            for age, path in enumerate(reversed(files), 1):
                os.utime(path, (now - age, now - age))  # Spark takes files in the order of their times.
                with path.open("rb") as file:
                    os.fsync(file)  # Or the first engine's commits would wait for these writes.
            partial.rename(whole)
        return whole / "in"

    def cached_input(self, wanted):
        """The same, just read, so that every engine finds it in the page cache."""
        folder = self.input(wanted)
        for path in files_below(folder):
            path.read_bytes()
        return folder


def files_below(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())
