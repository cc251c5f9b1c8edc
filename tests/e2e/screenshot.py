"""screenshot.py URL PROMPT draws docs/page.png from a running server, in the midst of its reply."""

import sys
import tempfile

from browser import Browser
from harness import ROOT, wait_until

if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        browser = Browser(profile)
        try:
            browser.open(sys.argv[1])
            browser.submit("prompt", sys.argv[2])
            wait_until(lambda: len(browser.text("conversation")) > 300, 300)
            (ROOT / "docs/page.png").write_bytes(browser.screenshot(width=1080))
        finally:
            browser.close()
