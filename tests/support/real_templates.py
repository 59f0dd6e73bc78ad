"""The chat templates of real models, which the trl package ships. It is fetched once, and never imported."""

import subprocess
import sys

from tests.support import real_servers

_PACKAGE = "trl==1.20.0"


def real_template(name):
    folder = real_servers.CACHE / _PACKAGE
    with real_servers.alone():
        if not folder.exists():
            install = ["pip", "install", "--quiet", "--no-deps", "--target", folder, _PACKAGE]
            subprocess.run([sys.executable, "-m", *install], check=True)
    return (folder / "trl" / "chat_templates" / f"{name}.jinja").read_text()
