"""/v1/embeddings and /v1/rerank, on one server and through the router."""

import json
import math
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
from check_server_router import HI, Router, models
from serving import CHAT, MESSAGES, Server, eventually, resident, run, stated, worker

FIXTURES = Path("tests/fixtures/embed")
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
QUERY = "Where does the rain fall?"  # that of the reranker's fixture


def serve(name, *flags):
    return Server("-c", 160, "--device", "cpu", *flags, model=FIXTURES / f"{name}.gguf")


def fixture(name):
    """The texts, transformers' results for them, and their tokens in all."""
    rows = json.loads((FIXTURES / f"{name}.json").read_text())
    n_tokens = sum(len(row["ids"]) for row in rows)
    return [row["text"] for row in rows], [row["result"] for row in rows], n_tokens


def answered(server, path, body, headers=None):
    status, reply = server.ask(path, body, headers)
    assert status == 200, reply
    return reply


def vectors(reply):
    return [item["embedding"] for item in reply["data"]]


def are_near(got, expected, distance):
    return all(math.dist(a, b) <= distance for a, b in zip(got, expected, strict=True))


def metric(server, name):
    with server.open("/metrics") as response:
        return float(re.search(rf"\nllamacpp:{name} (.+)", response.read().decode())[1])


def test_embeddings():
    for name in ("bert-mean", "qwen3-last"):
        texts, expected, n_tokens = fixture(name)
        with serve(name, "--api-key", "key", "--embedding", "-a", "named") as server:
            client = openai.OpenAI(base_url=server.url + "/v1", api_key="key", max_retries=0)
            reply = client.embeddings.create(model="any", input=texts)  # it asks for base64
            got = [item.embedding for item in reply.data]
            assert are_near(got, expected, 0.02) and reply.model == "named"
            assert [item.index for item in reply.data] == list(range(len(texts)))
            assert reply.usage.prompt_tokens == reply.usage.total_tokens == n_tokens
            plain = client.embeddings.create(model="any", input=texts, encoding_format="float")
            assert are_near([item.embedding for item in plain.data], got, 1e-8)
            assert client.embeddings.create(model="any", input=texts[2]).data[0].embedding == got[2]
            for n in (1, 2, 3):  # each has its own padding in base64
                short = client.embeddings.create(model="any", input=texts[0], dimensions=n)
                scaled = [x / math.hypot(*got[0][:n]) for x in got[0][:n]]
                assert are_near([short.data[0].embedding], [scaled], 1e-6)
            assert server.ask(EMBED, {"input": "a"})[0] == 401


def test_llama_cpp_routes():
    with serve("bert-cls") as server:
        reply = answered(server, EMBED, {"input": ["a", "b"]})
        assert answered(server, "/embeddings", {"input": ["a", "b"]}) == reply
        for path, field in [("/embedding", "input"), ("/embeddings", "content")]:
            bare = answered(server, path, {field: ["a", "b"]})
            assert [item["embedding"] for item in bare] == [[v] for v in vectors(reply)]
        assert metric(server, "prompt_tokens_total") == 4 * reply["usage"]["total_tokens"]
        assert answered(server, "/props", None)["pooling"] == "cls"
        assert not answered(server, "/slots", None)[0]["is_processing"]
        assert len(answered(server, "/tokenize", {"content": "a b"})["tokens"]) == 2


def test_reranking():
    texts, expected, n_tokens = fixture("bert-rank")
    asked = {"query": QUERY, "documents": texts}
    with serve("bert-rank", "--reranking") as server:
        reply = answered(server, RERANK, asked)
        order = [item["index"] for item in reply["results"]]
        scores = [item["relevance_score"] for item in reply["results"]]
        assert sorted(order) == list(range(len(texts))) and scores == sorted(scores, reverse=True)
        assert are_near([[score] for score in scores], [expected[i] for i in order], 0.02)
        assert reply["usage"] == {"prompt_tokens": n_tokens, "total_tokens": n_tokens}
        for path in ("/rerank", "/reranking", "/v1/reranking"):
            assert answered(server, path, {**asked, "top_n": 999}) == reply
        wrapped = {"documents": [{"text": text} for text in texts], "return_documents": True}
        best = answered(server, RERANK, {**asked, **wrapped, "top_n": 2})["results"]
        assert [item["document"]["text"] for item in best] == [texts[i] for i in order[:2]]
        bare = answered(server, "/rerank", {"query": QUERY, "texts": texts, "return_text": True})
        assert bare == [
            {"index": i, "score": s, "text": texts[i]} for i, s in zip(order, scores, strict=True)
        ]
        tied = answered(server, RERANK, {"query": "", "documents": ["a"] * 20})["results"]
        assert [item["index"] for item in tied] == list(range(20))


LONG = "x " * 200
REFUSALS = {
    "bert-mean": [
        (EMBED, {"input": ["a", LONG]}, "input[1] has 202 tokens, but the model takes at most 160"),
        (EMBED, {}, "input must be"),
        (EMBED, {"input": []}, "one or more"),
        (EMBED, {"input": ["a", None]}, "input[1] must be a string"),
        (EMBED, {"input": [[1, 2]]}, "not token ids"),
        (EMBED, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBED, {"input": "a", "dimensions": 9999}, "dimensions"),
        (EMBED, {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        (EMBED, {"input": "a", "embd_normalize": -1}, "embd_normalize"),
        (RERANK, {"query": "a", "documents": ["b"]}, "use /v1/embeddings"),
        (CHAT, {"messages": HI}, "use /v1/embeddings"),
        (MESSAGES + "/count_tokens", {"messages": HI}, "use /v1/embeddings"),
        ("/apply-template", {"messages": HI}, "use /v1/embeddings"),
        ("/setup", None, "use /v1/embeddings"),
    ],
    "bert-rank": [
        (RERANK, {"query": "a", "documents": [LONG]}, "documents[0] has 204 tokens with the query"),
        (RERANK, {"documents": ["a"]}, "query must be"),
        (RERANK, {"query": "a", "documents": "b"}, "documents must be a list"),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, "documents[0] must be a string"),
        (RERANK, {"query": "a", "documents": ["b"], "top_n": 0}, "top_n"),
        (EMBED, {"input": "a"}, "use /v1/rerank"),
    ],
}


def test_refusals():
    for name, cases in REFUSALS.items():
        with serve(name) as server:
            for path, body, words in cases:
                status, reply = server.ask(path, body)
                assert status == 400 and words in reply["error"]["message"], (path, body, reply)
            assert server.ask(*cases[0][:2])[1]["error"]["code"] == "context_length_exceeded"


def test_requests_at_once():
    texts = fixture("bert-mean")[0]
    for name in ("bert-mean", "qwen3-mean"):
        with serve(name) as server, ThreadPoolExecutor(6) as pool:
            alone = vectors(answered(server, EMBED, {"input": texts[:3]}))
            bodies = [{"input": [texts[i % 3]] * 9} for i in range(12)]
            for i, reply in enumerate(pool.map(lambda body: answered(server, EMBED, body), bodies)):
                assert vectors(reply) == [alone[i % 3]] * 9


def test_memory():
    with serve("bert-mean", "--memory", "48M") as server, ThreadPoolExecutor(8) as pool:
        status, reply = server.ask(EMBED, {"input": [""] * 20000})
        assert status == 413 and "--memory" in reply["error"]["message"], reply
        bodies = [{"input": ["a"] * 2000}] * 8
        statuses = set(pool.map(lambda body: server.ask(EMBED, body)[0], bodies))
        assert 200 in statuses and statuses <= {200, 503}, statuses
        assert resident(server, "VmHWM") <= stated(server, "at most") <= 48 << 20


def start_long_request(server):
    """It would take a minute or more, since each text is read with the long query."""
    body = json.dumps({"query": "x " * 150, "documents": ["a"] * 30000}).encode()
    link = server.connect()
    link.sendall(b"POST /v1/rerank HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
    eventually(lambda: metric(server, "requests_processing") == 1)
    return link


def test_leaving_and_stopping():
    short = {"query": "a", "documents": ["b"]}
    slow = ["--isa", "scalar", "--memory", "2G"]
    with serve("bert-rank", "--max-queue", 1, *slow) as server:
        with start_long_request(server):
            answered(server, RERANK, short)  # it does not wait for the long one
            assert answered(server, "/slots", None)[0]["is_processing"]
        eventually(lambda: "the client has gone" in server.log())
        assert metric(server, "requests_processing") == 0
    with serve("bert-rank", "--max-queue", 0, *slow) as server:
        with start_long_request(server) as link:
            status, reply = server.ask(RERANK, short)
            assert status == 503 and "--max-queue" in reply["error"]["message"]
            server.process.terminate()
            assert b"the server is stopping" in link.makefile("rb").read()
        assert server.process.wait(120) == 0


def test_with_a_worker():
    texts, expected, _ = fixture("qwen3-last")
    with worker() as other, serve("qwen3-last", "--rpc", other.address, "-ts", "1,1") as server:
        assert are_near(vectors(answered(server, EMBED, {"input": texts})), expected, 0.02)


def test_beside_a_chat_model():
    key = {"Authorization": "Bearer key"}
    with models("chat") as folder:
        for name in ("bert-mean", "qwen3-last", "bert-rank"):
            shutil.copy(FIXTURES / f"{name}.gguf", folder)
        flags = ["--models-dir", folder, "--api-key", "key", "--memory", "512M", "-ngl", 99]
        with Router(folder, *flags, "--spec-type", "ngram") as router:
            client = openai.OpenAI(base_url=f"http://{router.address}/v1", api_key="key")
            client.chat.completions.create(model="chat", messages=HI, max_tokens=2)
            for name in ("bert-mean", "qwen3-last"):
                texts, expected, _ = fixture(name)
                reply = client.embeddings.create(model=name, input=texts)
                assert are_near([item.embedding for item in reply.data], expected, 0.02)
            asked = {"model": "bert-rank", "query": QUERY, "documents": ["a", "b"]}
            assert len(answered(router, RERANK, asked, key)["results"]) == 2
            listed = answered(router, "/models", None, key)["data"]
            assert [model["status"]["value"] for model in listed] == ["loaded"] * 4
            assert router.ask(RERANK, asked)[0] == 401
            status, reply = router.ask(EMBED, {"model": "chat", "input": "a"}, key)
            assert status == 400 and "generates text" in reply["error"]["message"]


if __name__ == "__main__":
    run(globals())
