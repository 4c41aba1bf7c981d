import pytest
from hypothesis import given
from hypothesis import strategies as st

from trunkline_inference.models.sources import HubSource, default_name, parse_source
from trunkline_runtime.errors import StartupError


@pytest.mark.parametrize(
    ("text", "source"),
    [
        ("org/Qwen3.5-4B", HubSource("org/Qwen3.5-4B")),
        ("org/repo:Q4_K_M", HubSource("org/repo", quantization="Q4_K_M")),
        ("org/repo@8hb-4.5bpw", HubSource("org/repo", revision="8hb-4.5bpw")),
        ("org/repo:big/m.gguf@refs/pr/1", HubSource("org/repo", "big/m.gguf", "refs/pr/1")),
    ],
)
def test_a_hub_name_is_split_and_served_as_typed(text, source):
    assert parse_source(text) == source
    assert default_name(source) == text


def test_an_existing_path_beats_a_hub_name(tmp_path, monkeypatch):
    (tmp_path / "org/repo").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert parse_source("org/repo") == tmp_path / "org/repo"
    assert default_name(parse_source("org/repo/")) == "repo"
    assert default_name(parse_source("org/repo/..")) == "org"


def test_a_link_keeps_its_own_name(tmp_path):
    (tmp_path / "blob").touch()
    (tmp_path / "model.gguf").symlink_to("blob")
    assert parse_source(str(tmp_path / "model.gguf")) == tmp_path / "model.gguf"


@pytest.mark.parametrize("text", ["", "qwen3", "./absent", "models/absent.gguf", "a/b/c", "a/b@", "x" * 5000])
def test_a_mistyped_path_is_not_sent_to_the_hub(text):
    with pytest.raises(StartupError, match="no file or folder"):
        parse_source(text)


@given(st.text(alphabet="xy7/:@-_\0\né", max_size=12))
def test_any_text_is_a_source_or_a_clear_error(text):
    try:
        source = parse_source(f"x{text}")
    except StartupError as error:
        assert repr(f"x{text}") in str(error)
    else:
        assert str(source) == f"x{text}"


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://huggingface.co/org/repo/", "org/repo"),
        ("hf.co/org/repo:Q8_0", "org/repo:Q8_0"),
        ("https://huggingface.co/org/repo/tree/4.0bpw", "org/repo@4.0bpw"),
        ("https://huggingface.co/org/repo/tree/refs%2Fpr%2F2/Q8_0", "org/repo:Q8_0@refs/pr/2"),
        (
            "https://huggingface.co/org/repo/resolve/main/a/m-Q8_0.gguf?download=true",
            "org/repo:a/m-Q8_0.gguf",
        ),
        ("https://huggingface.co/org/repo?show_file_info=m-Q8_0.gguf", "org/repo:m-Q8_0.gguf"),
        ("https://huggingface.co/org/repo/blob/main/config.json", "org/repo"),
    ],
)
def test_an_address_on_the_hub_is_a_name(url, name):
    assert parse_source(url) == parse_source(name)


@pytest.mark.parametrize("url", ["https://hub.example/org/repo", "https://huggingface.co/datasets/org"])
def test_any_other_address_is_refused(url):
    with pytest.raises(StartupError, match="no hub name"):
        parse_source(url)
