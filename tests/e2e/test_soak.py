"""Memory and descriptors stay flat. YOKE_SOAK_REQUESTS sets the number of requests."""

import importlib
import os
import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import CPU, NO_PROXY, TINY, Server, count_descriptors, memory_mib, send, wait_until

CLIENTS = 64
SCHEMA = {"type": "json_schema", "json_schema": {"schema": {"type": "array", "maxItems": 2}}}
MALFORMED = [b"", b'{"prompt": ', b"[" * 999, b'{"prompt": [-1]}', b'{"prompt": "\xff"}']


class Client:
    """Each method makes one request, and checks its answer if it waits for one."""

    def __init__(self, server, proto, seed):
        self.server, self.proto, self.rng = server, proto, random.Random(seed)
        self.tokens = [self.rng.randrange(500) for _ in range(self.rng.randint(1, 200))]
        self.body = {"prompt": self.tokens, "max_tokens": 6, "ignore_eos": True}
        self.chat = {
            "messages": [{"role": "user", "content": str(self.tokens[:9])}],
            "max_tokens": 6,
        }

    def complete(self):
        assert (
            self.server.complete(**self.body, n=2, logprobs=3)["usage"]["completion_tokens"] == 12
        )

    def stream(self):
        assert self.server.stream(**self.chat)[-1]["choices"][0]["finish_reason"]

    def constrain(self):
        assert self.server.choice(**self.chat, response_format=SCHEMA)["finish_reason"]

    def ask_anthropic(self):
        assert self.server.request("POST", "/v1/messages", json=self.chat).json()["stop_reason"]

    def call_grpc(self):
        grpc = importlib.import_module("grpc")
        leaves = self.rng.random() < 0.5
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(self.server.grpc, NO_PROXY + own_connection) as channel:
            request = self.proto.GenerateRequest(
                token_ids=self.tokens, max_tokens=200 if leaves else 6
            )
            call = self.proto.InferenceStub(channel).Generate(request)
            assert next(call).token_ids if leaves else list(call)[-1].finish_reason

    def leave(self):
        with send(self.server, {**self.body, "max_tokens": 200, "stream": True}) as connection:
            for _ in range(self.rng.randrange(3)):
                connection.recv(4096)

    def break_off(self):
        with socket.create_connection(self.server.http_address, 60) as connection:
            start = b"POST /v1/completions HTTP/1.1\r\nContent-Length: 100000\r\n\r\n{"
            connection.sendall(self.rng.choice([start, start[:20], self.rng.randbytes(200)]))

    def send_malformed(self):
        body = self.rng.choice(MALFORMED)
        assert self.server.request("POST", "/v1/completions", data=body).status_code == 400

    def look(self):
        assert self.server.request("GET", self.rng.choice(["/", "/metrics", "/status"])).ok

    def act(self):
        whole = [self.complete, self.stream, self.constrain, self.ask_anthropic, self.call_grpc]
        self.rng.choice([*whole, self.leave, self.break_off, self.send_malformed, self.look])()


def test_mixed_requests_leave_nothing_behind(proto):
    """The first two rounds fill the caches and the allocator's arenas."""
    requests, rounds = int(os.environ.get("YOKE_SOAK_REQUESTS", 1500)), 5
    options = [*CPU, "--ranks", 2, "--context", 512, "--conversation-cache-mib", 1]
    with Server(TINY, *options) as server, ThreadPoolExecutor(CLIENTS) as pool:
        pids = [server.process.pid, *server.workers()]
        descriptors, memory = count_descriptors(*pids), []
        for first in range(rounds):
            seeds = range(first, requests, rounds)
            list(pool.map(lambda seed: Client(server, proto, seed).act(), seeds))
            server.await_requests(running=0)
            wait_until(lambda: count_descriptors(*pids) <= descriptors)
            memory.append([round(memory_mib(pid, "RssAnon"), 1) for pid in pids])
        print(f"{requests} requests; {descriptors} descriptors; MiB of each process: {memory}")
        status = server.status()
        assert (status["restarts"], status["kv_pages_used"]) == ("0", 0)
        for warm, last in zip(memory[1], memory[-1], strict=True):
            assert last <= warm + 4


@pytest.mark.gpu
def test_vram_is_flat_over_thousands_of_prompt_lengths():
    def used_mib():
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return int(subprocess.check_output(query))

    rng = random.Random(0)
    lengths = rng.sample(range(1, 3001), 3000)
    prompts = [[rng.randrange(500) for _ in range(length)] for length in lengths]
    with Server(TINY, "--devices", "0", "--context", 4096) as server, ThreadPoolExecutor(8) as pool:
        used = []
        for part in (prompts[:500], prompts[500:]):
            list(pool.map(lambda prompt: server.complete(prompt=prompt, max_tokens=4), part))
            used.append(used_mib())
        assert used[1] <= used[0] + 8, used


@pytest.mark.gpu
def test_a_gpu_is_swapped_and_given_back():
    options = ["--devices", "0", "--context", 256, "--parallel", 1, "--idle-unload", 2]
    options += ["--alias", "a", "--add-model", f"b={TINY.with_name('qwen35moe.gguf')}"]
    body = {"prompt": [1, 2, 3], "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    with Server(TINY, *options) as server:
        first, other = (server.choice(model=name, **body)["token_ids"] for name in "ab")
        assert first != other
        wait_until(lambda: server.status()["state"] == "STATE_UNLOADED")
        assert server.workers() == []
        assert server.choice(model="a", **body)["token_ids"] == first
