"""Swaps real models under four clients, and reports memory and the tokens that were read.

    check_real_router.py MODELS_FOLDER MEBIBYTES

No two of the folder's models may fit that memory together. Each client holds a conversation with
each model, and goes from one to the next for 20 turns.
"""

import contextlib
import re
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from check_server_router import Router
from serving import cached, evaluated, story, user

N_CLIENTS, N_TURNS = 4, 20


def resident_mebibytes(pid, field):
    with contextlib.suppress(OSError):
        if found := re.search(field + r":\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) / 1024
    return 0


def converse(router, names, client):
    """Returns the prompt's length and the tokens read, for each turn that returns to a model."""
    histories, n_known, turns = {name: [] for name in names}, {}, []
    for turn in range(N_TURNS):
        name = names[(client + turn) % len(names)]
        text = "And then?" if name in n_known else "Go on: " + story(3000 * client, 1500)
        histories[name].append(user(text))
        reply = router.chat(histories[name], model=name, max_tokens=8)
        histories[name].append(reply["choices"][0]["message"])
        if name in n_known:
            assert cached(reply) >= n_known[name], reply
            turns.append((reply["usage"]["prompt_tokens"], evaluated(reply)))
        n_known[name] = reply["usage"]["prompt_tokens"]
    return turns


def main(folder, limit):
    flags = ["--models-dir", folder, "--memory", f"{limit}M", "-c", 4096]
    with tempfile.TemporaryDirectory() as scratch, Router(Path(scratch), *flags) as router:
        names, peak = list(router.statuses()), 0
        with ThreadPoolExecutor(N_CLIENTS) as pool:
            clients = [pool.submit(converse, router, names, i) for i in range(N_CLIENTS)]
            while not all(client.done() for client in clients):
                children = router.children()
                assert len(children) <= 1, "two models are loaded together"
                processes = [router.process.pid, *children]
                peak = max(peak, sum(resident_mebibytes(pid, "VmHWM") for pid in processes))
                time.sleep(0.05)
        prompts, reads = zip(*(turn for client in clients for turn in client.result()), strict=True)
        print(*re.findall(r".* needs .*", router.log()), sep="\n")
        print(f"{N_CLIENTS * N_TURNS} requests, {router.log().count('to make room')} swaps")
        print(f"peak resident memory: {peak:.0f} of {limit} MiB")
        print(f"returning turns read {min(reads)} to {max(reads)} tokens", end=" ")
        print(f"of {min(prompts)} to {max(prompts)}")
        assert peak < limit


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
