"""What Qwen Code and Kimi Code are refused before anything starts."""

import pytest

from coral_mcp.agents.brands import load_brand
from coral_mcp.errors import CoralError
from coral_mcp.gateway.discovery import find_credential
from tests.support import runs

LOGIN = """
    default_model = "kimi-code/k3"
    models."kimi-code/k3" = {provider = "managed:kimi-code", model = "k3"}
    providers."managed:kimi-code" = {type = "kimi", api_key = "", oauth = {storage = "file", key = "oauth/kimi-code"}}
"""


@pytest.mark.parametrize(
    ("brand", "files", "words"),
    [
        ("qwen", {}, "DASHSCOPE_API_KEY is not set"),
        ("qwen", {".qwen/settings.json": '{"security": {"auth": {"selectedType": "qwen-oauth"}}}'}, "'qwen-oauth'"),
        ("kimi", {}, "KIMI_MODEL_API_KEY is not set"),
        ("kimi", {".kimi-code/config.toml": LOGIN}, "login is not read"),
    ],
)
def test_openais_key_is_never_taken_in_place_of_a_missing_one(tmp_path, monkeypatch, brand, files, words):
    runs.write_files(tmp_path, files)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OPENAI_API_KEY", "the-key-for-openai")
    with pytest.raises(CoralError, match=words):
        find_credential(brand, load_brand(brand))
    monkeypatch.setenv(f"CORAL_{brand.upper()}_API_KEY", "its-own-key")
    assert find_credential(brand, load_brand(brand)).key == "its-own-key"
