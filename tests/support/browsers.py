"""A real browser."""

import os
import shutil
import subprocess

import pytest


def dumped_page(url, profile_folder, *more_flags):
    """The document as the browser has built it, once it has loaded."""
    browser = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --disable-dev-shm-usage --dump-dom"
    flags += " --no-sandbox" if os.geteuid() == 0 else ""
    command = [browser, *flags.split(), *more_flags, f"--user-data-dir={profile_folder}", url]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
