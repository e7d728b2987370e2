"""Which container a file is read as, and which files are refused."""

import gzip
import json

import pytest

from megatron_kl.data import text
from megatron_kl.data.prompts import read_prompts
from tests.support.files import save

PAGE = "<!DOCTYPE html>\n<html><body>Sign in</body></html>\n"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def contents(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.content for prompt in read_prompts(tmp_path / name)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.html", "Hello\n", ".html files aren't read"),
        ("a.YAML.gz", gzip.compress(b"prompt: hi\n", mtime=0), ".yaml files aren't read"),
        ("README.md", "# A data set\n", ".md files aren't read"),
        ("a.xlsx", b"PK\x03\x04", ".xlsx files aren't read"),
        *[("a.csv", content, "line 1: found no header") for content in (PAGE, POINTER, '{"prompt": "hi"}')],
        *[("a.jsonl", content, "line 1: invalid JSON") for content in (PAGE, POINTER, b"PAR1", "one\ntwo\n")],
        *[("a.parquet", content, "damaged Parquet") for content in (PAGE, POINTER, '{"prompt": "hi"}')],
        ("a.pt", "one\n", "damaged, or no torch file"),
        ("a.jsonl", 2 * '"hi"\n'.encode("utf-8-sig"), "line 2: invalid JSON: Unexpected UTF-8 BOM"),
        pytest.param("a.txt", b"line\r\n" * 5000 + b"caf\xe9 au lait\r\n", "isn't Unicode text", id="late"),
    ],
)
def test_markup_and_misnamed_files_are_refused(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        contents(tmp_path, name, content)


@pytest.mark.parametrize(
    "first", ["<s>[INST] Hi [/INST]", "<|im_start|>user", "<header> means what?", "Q: why?", "- a list", "# 1"]
)
def test_prompts_may_start_like_markup(tmp_path, first):
    assert contents(tmp_path, "a.txt", f"{first}\n{first}\n") == [first, first]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_in_each_encoding(tmp_path, encoding):
    lines = ["Écris « 你好 » 🙂", "一 + 一"]
    content = "\r\n".join(lines).encode(encoding)
    assert contents(tmp_path, "a.txt", content) == contents(tmp_path, "a.txt.gz", gzip.compress(content)) == lines


def test_a_gzipped_array_is_refused_at_the_limit_without_being_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE", 10_000)
    array = json.dumps([{"prompt": "hi"}] * 5000, indent=1).encode()
    assert contents(tmp_path, "a.json", array) == ["hi"] * 5000
    with pytest.raises(ValueError, match=r"over the limit of 10,000 characters. Save it as JSON Lines"):
        contents(tmp_path, "a.json.gz", gzip.compress(array)[:-20])  # reading on would find the damage


def test_parquets_maps_and_json_values_are_objects(tmp_path):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    message = {"role": "user", "content": "hi"}
    as_json = pyarrow.array([json.dumps(message)], pyarrow.json_())
    table = {
        "messages": pyarrow.ListArray.from_arrays([0, 1], as_json),
        "extra_info": pyarrow.array([[("level", 3)]], pyarrow.map_(pyarrow.string(), pyarrow.int64())),
    }
    parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    (prompt,) = read_prompts(tmp_path / "a.parquet")
    assert (prompt.content, prompt.columns) == ([message], {"extra_info": {"level": 3}})


def test_a_reward_still_finds_the_keys_that_parquet_filled_in(tmp_path):
    rows = [{"prompt": "a", "extra_info": {"x": 1}}, {"prompt": "b", "extra_info": {"y": 2}}]
    assert read_prompts(save(tmp_path, rows, "parquet"))[0].columns == {"extra_info": {"x": 1, "y": None}}
