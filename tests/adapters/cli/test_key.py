import json
import os

import pytest

from ratelimitly import parse_auth_key
from ratelimitly.local import new_auth_key

KEY = new_auth_key()
INFO = parse_auth_key(KEY)


def test_a_new_key_can_be_piped_to_inspect(run):
    made = run("key", "new", "--auth-type", "cookie", "--dedup-ttl-ms-max", 300).stdout
    fields = json.loads(run("key", "inspect", "--json", input=made).stdout)
    assert (fields["auth_type"], fields["dedup_ttl_ms_max"]) == ("cookie", 300)
    assert fields["key_id"] == parse_auth_key(made).key_id


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_inspect_shows_no_secret(run, options):
    output = run("key", "inspect", *options, env={"RATELIMITLY_AUTH_KEY": KEY}).output
    assert INFO.default_dns_srv in output
    for secret in ("secret", KEY[25:45], INFO.secret.hex()[:16], repr(INFO.secret)[2:20]):
        assert secret not in output


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("form", ["{}", "{}\r\n", '\n "{}" \n\n'])
def test_key_files_as_editors_and_shells_save_them(run, tmp_path, encoding, form):
    path = tmp_path / "key"
    path.write_bytes(form.format(KEY).encode(encoding))
    result = run("key", "inspect", "--json", "--key-file", path, env={"RATELIMITLY_AUTH_KEY": "x"})
    assert json.loads(result.stdout)["key_id"] == INFO.key_id


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (KEY[:-1].encode(), "Copy the whole key"),
        (f"RATELIMITLY_AUTH_KEY={KEY}".encode(), "without 'NAME='"),
        (b"\x80\xfe\x81", "Copy the whole key"),
        (KEY.encode() * 10_000, "over 1,024 characters"),
    ],
    ids=["empty", "cut", "dotenv", "binary", "huge"],
)
def test_a_bad_key_is_explained_but_not_repeated(run, content, message):
    result = run("key", "inspect", "--key-file", "-", input=content)
    assert result.exit_code == 2
    assert message in result.stderr
    assert KEY[25:45] not in result.output


@pytest.mark.parametrize(
    "arguments",
    [["key", "inspect", KEY], ["doctor", f"--key-file={KEY.upper()}"], [KEY]],
    ids=["argument", "option", "command"],
)
def test_a_key_on_the_command_line_is_refused_and_not_repeated(run, arguments):
    result = run(*arguments)
    assert result.exit_code == 2
    assert "--key-file" in result.stderr
    assert KEY[25:45] not in result.output.lower()


def test_output_makes_a_private_file_and_never_overwrites(run, tmp_path):
    path = tmp_path / "key"
    assert run("key", "new", "--output", path).output == ""
    first = parse_auth_key(path.read_text())
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0
    assert run("key", "new", "--output", path).exit_code == 2
    assert parse_auth_key(path.read_text()) == first


def test_a_quota_that_a_key_cannot_hold_names_its_neighbours(run):
    result = run("key", "new", "--rate-buckets-max", 1000)
    assert result.exit_code == 2
    assert "use 512 or 1024" in result.stderr
