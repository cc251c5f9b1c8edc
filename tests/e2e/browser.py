"""Headless Chromium, driven through its DevTools pipe. It can resolve no name but localhost."""

import base64
import itertools
import json
import os
import signal
import subprocess

from harness import wait_until

OPTIONS = [
    *("--headless", "--remote-debugging-pipe", "--disable-gpu", "--disable-dev-shm-usage"),
    *("--no-proxy-server", "--disable-background-networking", "--disable-component-update"),
    "--hide-scrollbars",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
    *["--no-sandbox"] * (os.geteuid() == 0),
]


class Browser:
    def __init__(self, profile):
        self.process = subprocess.Popen(
            [
                "sh",
                "-c",
                'exec chromium "$@" 3<&0 4>&1 >&2',
                "sh",
                *OPTIONS,
                f"--user-data-dir={profile}",
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self.ids, self.unread, self.session, self.events = itertools.count(), b"", {}, []
        target = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Log", "Network", "Runtime"):
            self.call(f"{domain}.enable")

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.communicate()

    def read(self):
        while b"\0" not in self.unread:
            more = self.process.stdout.read1()
            assert more, "Chromium has ended"
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        return json.loads(message)

    def call(self, method, **params):
        request = {"id": next(self.ids), "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self.read()).get("id") != request["id"]:
            self.events.append(message)
        assert "result" in message, message
        return message["result"]

    def heard(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, url):
        self.events.clear()
        self.call("Page.navigate", url=url)
        wait_until(lambda: self.evaluate("document.readyState") == "complete", 60)

    def evaluate(self, script):
        answer = self.call(
            "Runtime.evaluate", expression=script, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def text(self, element_id):
        """What a person can see of an element."""
        element = f"document.getElementById('{element_id}')"
        return self.evaluate(f"{element}.checkVisibility() ? {element}.innerText : ''")

    def await_text(self, element_id, part):
        wait_until(lambda: part in self.text(element_id), 120)

    def submit(self, field_id, text):
        """Types over what a field holds, and presses its form's button."""
        field = f"document.getElementById('{field_id}')"
        wait_until(lambda: self.evaluate(f"{field}.checkVisibility()"), 60)
        self.evaluate(f"{field}.focus(); {field}.select()")
        self.call("Input.insertText", text=text)
        self.evaluate(f"{field}.form.querySelector('button').click()")

    def screenshot(self, width):
        size = {"width": width, "height": 100, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        picture = self.call("Page.captureScreenshot", captureBeyondViewport=True)
        return base64.b64decode(picture["data"])
