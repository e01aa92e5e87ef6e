import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """BFCL's own wheel, which pip downloads."""
    folder = tmp_path_factory.mktemp("bfcl")
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--dest",
        folder,
        "bfcl-eval==2026.3.23",
    ]
    subprocess.run(command, check=True, capture_output=True)
    return next(folder.glob("*.whl"))
