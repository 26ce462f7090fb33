"""Reads a page, as a parser and as Chromium do."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest


def elements(markup):
    """Each tag with its attributes, and all the text."""

    class Collector(HTMLParser):
        def handle_starttag(self, tag, attributes):
            found.append((tag, dict(attributes)))

        def handle_data(self, data):
            words.append(data)

    found, words = [], []
    Collector().feed(markup)
    return found, "".join(words)


def rendered(page, folder):
    """The page's DOM after it has loaded. Its picture is left in `shot.png`."""
    browser = shutil.which("chromium") or pytest.skip("chromium is not on PATH")
    (folder / "page.html").write_text(page, encoding="utf-8")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom window-size=1200,1600"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={folder}/p"]
    command += [f"--screenshot={folder}/shot.png", (folder / "page.html").as_uri()]
    return subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
