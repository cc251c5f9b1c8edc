"""A display's watchdog kills a long kernel, so none may wait for a rank that is still loading."""

import subprocess
import time

import pytest
from harness import Server, frozen, wait_until
from synthetic import make_model


def gpu_utilisation():
    query = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


@pytest.mark.gpu
def test_the_gpu_idles_while_one_rank_is_slow_to_load(tmp_path):
    make_model(model := tmp_path / "zeros.gguf", "--layers", 12, "--headers-only")
    options = ["--devices", "0,0", "--split", "tensor", "--context", 256, "--parallel", 1]
    with Server(model, *options, ready=False) as server:

        def progress():
            status = server.status()["progress"]
            return int(status["done_bytes"]) / max(int(status["total_bytes"]), 1)

        wait_until(lambda: progress() > 0, 120)
        with frozen(server.workers()[1]):
            # The other rank has half of the weights, and is done when nothing moves any more.
            wait_until(lambda: progress() >= 0.5, 30)
            before = None
            while before != (before := progress()):
                time.sleep(2)
            assert before < 1, "both ranks had loaded already"
            assert min(gpu_utilisation() for _ in range(5)) < 50
        server.await_log("ready in")
