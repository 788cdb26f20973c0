import re

import pytest
from harness import MIB, SOURCE, TENSORD, run


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ('memory_limt = "1GiB"', 'unknown key "memory_limt"'),
        ('memory-limit = "1GiB"', "write memory_limit"),
        ("[cuda]", "no tables"),
        ('memory_limit = "lots"', '"lots"'),
        ("memory_limit = -1", '"-1"'),
        ("memory_limit = 8GiB", ""),
        ("memory_limit = 1.5", "text in quotes"),
        ('max_names = "9"', "without quotes"),
        ("max_names = 0", "from 4"),
        ('cuda_allow_mps = "yes"', "true or false"),
        ('group = "no-such-group"', "no group"),
        ('log_level = "error"', "redefine"),
        ('socket = ""', "empty"),
        ('token_file = "missing"', "No such file"),
        ('listen = "127.0.0.1:1"', "needs a token"),
        ('metrics = "7412"', "HOST:PORT"),
        ('"\\u001b[2J" = 1', "unknown key"),
    ],
)
def test_a_mistake_is_named_by_its_line(tmp_path, line, text):
    path = tmp_path / "tensord.toml"
    path.write_text(f'# A comment.\nlog_level = "info"\n{line}\n')
    error = run(TENSORD, "--config", path, "--socket", tmp_path / "socket", status=2).stderr
    assert error.startswith(f"tensord: {path}:3: ")
    assert text in error
    assert error[:-1].isprintable()
    assert [file.name for file in tmp_path.iterdir()] == ["tensord.toml"]


def test_a_file_that_cannot_be_read_is_an_error(tmp_path):
    for path, text in [
        (tmp_path / "missing", "No such file"),
        (tmp_path, "directory"),
        ("/dev/zero", "more than"),
    ]:
        assert text in run(TENSORD, "--check", "--config", path, status=2).stderr


def test_flags_win_and_paths_start_at_the_file(launch, token_file):
    path = token_file.with_name("tensord.toml")
    lines = [
        '\ufeffmemory_limit = "64MiB"',
        'listen = "localhost:0"',
        'token_file = "token"',
        "max_names = 1_000",
    ]
    path.write_text("\r\n".join(lines))
    daemon = launch("--config", path)
    assert daemon.store.status().limit_bytes == 64 * MIB
    assert daemon.address.startswith("localhost:")
    assert (
        launch("--memory-limit", "32MiB", "--config", path).store.status().limit_bytes == 32 * MIB
    )


def test_the_example_has_every_key_and_each_is_valid(token_file, certify):
    example = (SOURCE / "deploy/tensord.toml").read_text()
    lines = dict(re.findall(r"^# (\w+) = (.*)", example, re.M))
    flags = set(re.findall(r"^  --([a-z-]+)", run(TENSORD, "--help").stdout, re.M))
    assert {key.replace("_", "-") for key in lines} == flags - {"config", "check", "version"}
    for file in certify():
        token_file.with_name(file.name).write_bytes(file.read_bytes())
    path = token_file.with_name("tensord.toml")
    for text in (example, "\n".join(f"{key} = {value}" for key, value in lines.items())):
        path.write_text(text)
        assert run(TENSORD, "--check", "--config", path).stderr == ""
