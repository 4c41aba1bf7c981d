"""`trunkline serve` with models that nobody has configured. They are tiny, with random weights."""

import re

import httpx2

from bench.ports import free_port
from tests.cli.models.stores import add_to_ollama, write
from tests.cli.processes import TRUNKLINE, run, started, wait_for
from tests.inference.backends.llama_cpp.tiny_gguf import write_tiny_gguf


def test_stored_models_run_by_name_within_the_stores_and_a_keys_limits(env, hub, tmp_path):
    write_tiny_gguf(outside := tmp_path / "outside.gguf")
    gguf, ollama, lm_studio = outside.read_bytes(), tmp_path / "ollama", tmp_path / "lm/models"
    env |= {
        "OLLAMA_MODELS": str(ollama),
        "LMSTUDIO_HOME": str(lm_studio.parent),
        "TRUNKLINE_API_KEY": "owner",
    }
    for name in ("tiny:latest", "remote:1"):
        add_to_ollama(ollama, name, model=gguf)
    write(lm_studio / "maker/one/m-Q8_0.gguf", gguf)
    write(lm_studio / "maker/junk/m-Q8_0.gguf", b"junk" * 10)
    (lm_studio / "maker/one/m-F16.gguf").symlink_to(outside)
    hub.branches["main"] = {"m-Q4_K_M.gguf": gguf}
    port, log = free_port(), tmp_path / "log"
    upstream = (
        f"[upstreams.lab]\nkind = 'chat'\nbase_url = 'http://127.0.0.1:{free_port()}'\nmodels = ['remote:1']"
    )
    config = write(tmp_path / ".config/trunkline/trunkline.toml", f"port = {port}\n{upstream}".encode())
    limited = {"Authorization": f"Bearer {run(['keys', 'add', 'k', '--model=maker/*'], env).stdout.strip()}"}

    def ask(model, headers=None):
        body = {"model": model, "input": "Hi", "max_output_tokens": 16}
        return http.post("/v1/responses", json=body, headers=headers)

    def listed(query="", headers=None):
        return [model["id"] for model in http.get(f"/v1/models{query}", headers=headers).json()["data"]]

    owner = {"Authorization": "Bearer owner"}
    with (
        started([*TRUNKLINE, "serve"], env, log) as process,
        httpx2.Client(
            base_url=f"http://127.0.0.1:{port}", headers=owner, trust_env=False, timeout=90
        ) as http,
    ):
        wait_for(lambda: "Trunkline is ready" in log.read_text() or process.poll() is not None)
        assert ask("tiny").json()["usage"]["output_tokens"] > 0
        assert listed("?model=tiny") == ["remote:1", "tiny:latest", "maker/one:Q8_0", "tiny"]
        assert ask("remote:1").json()["error"]["code"].startswith("upstream")

        assert listed("?model=tiny", limited) == ["maker/one:Q8_0"]
        assert {ask(name, limited).status_code for name in ("tiny", "tiny:latest")} == {403}
        assert "outside the stores" in ask("maker/one:F16", limited).text
        assert "is not a GGUF" in ask("maker/junk:Q8_0").text
        for name in (str(outside), "maker/../../../outside.gguf", "org/repo"):
            assert ask(name).json()["error"]["code"] == "model_not_found"
        assert hub.requests == []

        assert run(["pull", "https://huggingface.co/org/repo/blob/main/m-Q4_K_M.gguf"], env).returncode == 0
        hub.requests.clear()
        assert (ask("org/repo").status_code, hub.requests) == (200, [])
        listing = run(["models"], env).stdout
        assert re.search(r"org/repo:Q4_K_M +loaded +512 +llama\.cpp .* Hugging Face\n", listing)
        assert re.search(r"maker/one:Q8_0 +unloaded .* LM Studio\n", listing)
        assert run(["rm", "org/repo"], env).returncode == 0
        wait_for(lambda: "org/repo:Q4_K_M" not in listed())

        config.write_text(f"find_models = false\n{config.read_text()}")
        assert run(["reload"], env).returncode == 0
        wait_for(lambda: listed() == ["remote:1"])
        assert ask("tiny").json()["error"]["code"] == "model_not_found"
    assert "Traceback" not in log.read_text()
