"""What seqcheck stores holds no secret, and none of the user's text unless that is asked for."""

import json
import sys
from pathlib import Path

import pytest
import warm_loops
from verdicts import ROOT

from seqcheck import Report, Result
from seqcheck.core import secrets

SECRET = "sesame-opens"
RANDOM = "9f3a61c07be24d58a1c6e0f4b7d2935c8e41a6f0"
OWN_DATA = ROOT / "tests/loops/own_data.py"
ECHO = 'echo "$@"; exit 1'
LEAKS = {
    "a variable in the command": ["env", f"HF_TOKEN={SECRET}", "sh", "-c", "echo $HF_TOKEN"],
    "a flag": ["sh", "-c", ECHO, "_", "--hub_token", SECRET],
    "a flag with =": ["sh", "-c", ECHO, "_", f"--wandb-api-key={SECRET}"],
    "a passphrase": ["sh", "-c", 'echo "$2"', "_", "--password", f"it's {SECRET} now"],
    "an override": ["sh", "-c", ECHO, "_", f"+logger.apiKey={SECRET}"],
    "JSON in a word": ["sh", "-c", ECHO, "_", json.dumps({"token": SECRET})],
    "inside a script": ["sh", "-c", f"export AWS_SECRET_ACCESS_KEY='{SECRET}'; env | grep AWS_S"],
    "a URL": ["sh", "-c", ECHO, "_", f"postgresql://me:{SECRET}@db/runs"],
    "a URL with a slash": ["sh", "-c", ECHO, "_", f"mysql://me:a/{SECRET}@db/runs"],
    "a short name": ["sh", "-c", ECHO, "_", "--pwd", SECRET],
    "several values": ["sh", "-c", ECHO, "_", "--api_keys", "another", SECRET],
    "a YAML block": ["sh", "-c", 'tail -1 "$0"; exit 1', "block.yaml"],
    "a query": ["sh", "-c", ECHO, "_", f"https://store/a.jsonl?v=1&sig={SECRET}"],
    "a header": ["sh", "-c", ECHO, "_", f"Authorization: Bearer {SECRET}"],
    "a bare key": ["sh", "-c", ECHO, "_", "login", RANDOM],
    "the environment": ["sh", "-c", "echo the key is $MY_SERVICE_KEY; exit 1"],
    "a URL in the environment": ["sh", "-c", "echo ${DATABASE##*:}; exit 1"],
    "a config": ["sh", "-c", 'cut -d " " -f 2 "$0"; exit 1', "{config:job.yaml}"],
    "a config after =": ["sh", "-c", 'cut -d " " -f 2 "${0#*=}"; exit 1', "--config=job.yaml"],
    ".env": ["sh", "-c", ". ./.env; echo $OPENAI_API_KEY; exit 1"],
    "the hub's token file": ["sh", "-c", 'cat "$HF_HOME/token"; exit 1'],
    "at the cut of a long line": ["sh", "-c", "printf '%292s%s' x $MY_SERVICE_KEY; exit 1"],
}


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(secrets, "_remembered", set())


def every_format(cli, report="out/run.json"):
    forms = ("--html", "out/r.html", "--markdown", "out/r.md", "--junit", "out/r.xml")
    cli("report", report, *forms)
    cli("diff", report, report, "--markdown", "out/diff.md")
    cli("accept", report, "--known", "out/known.json", "--reason", "Meant.")
    return stored("out")


def stored(folder):
    return "\n".join(path.read_text() for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("name", LEAKS)
def test_no_secret_is_stored_even_with_the_output(cli, monkeypatch, name):
    words = LEAKS[name]
    places = {
        "MY_SERVICE_KEY": lambda: monkeypatch.setenv("MY_SERVICE_KEY", SECRET),
        "DATABASE": lambda: monkeypatch.setenv("DATABASE", f"mysql://me:{SECRET}@db"),
        "job.yaml": lambda: Path("job.yaml").write_text(f"hub_token: {SECRET}\n"),
        "block.yaml": lambda: Path("block.yaml").write_text(f"hub_token: >-\n  {SECRET}\n"),
        ".env": lambda: Path(".env").write_text(f"OPENAI_API_KEY={SECRET}\n"),
        "HF_HOME": lambda: Path("token").write_text(f"{SECRET}\n"),
    }
    monkeypatch.setenv("HF_HOME", str(Path.cwd()))
    for place, put in places.items():
        if place in " ".join(words):
            put()
    cli("run", "--keep-text", "--json", "out/run.json", "--", *words)
    text = every_format(cli)
    assert secrets.MASK in Report.load("out/run.json").results[0].message
    assert SECRET[:6] not in text
    assert RANDOM[:6] not in text


@pytest.mark.parametrize(
    "text",
    [
        "trl sft --eos_token '<|im_end|>' --pad-token endoftext --input_key messages",
        "--key text --loss token=mean --run_name Qwen25Coder7BInstructSFT2024v3",
        "--hub_token --push_to_hub --use_auth_token true --max_new_tokens 1000000",
        f"--model_revision {RANDOM} /cache/snapshots/{RANDOM}/a me/model@{RANDOM}",
        "Qwen2_5_VLForConditionalGeneration Wav2Vec2ForSequenceClassification",
        "meta-llama/Llama-3.1-8B-Instruct-AWQ-INT4 hf_hub_download_with_retries",
        "unknown key: attention_mask. KeyError: 'input_ids'. The end token: missing",
        "env HF_TOKEN=$HF_TOKEN tokenizer=gpt2-large --json-key content git@host:me/repo",
    ],
)
def test_what_is_no_secret_stays(text):
    assert secrets.masker()(text) == text


def test_a_password_that_is_a_common_word_leaves_the_report_readable(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "passed")
    report = Report(results=(Result(target="a", rule="no-crash", status="passed"),))
    report.save(tmp_path / "r.json")
    assert Report.load(tmp_path / "r.json") == report


@pytest.mark.long
def test_an_accepted_command_is_known_under_another_token(cli):
    Path("train.py").write_text(OWN_DATA.read_text().replace("    optimizer.zero_grad()\n", ""))
    command = ("--no-reruns", "--", sys.executable, "train.py", "--hub_token")
    assert cli("run", "--json", "out/run.json", *command, SECRET).exit_code == 1
    assert SECRET not in every_format(cli)
    assert cli("run", "--known", "out/known.json", *command, "another-one").exit_code == 0


def test_a_secret_in_an_older_report_goes_no_further(cli):
    result = {"target": "a", "rule": "gradient-matches", "status": "failed", "kind": "command"}
    result |= {"definition": f"env HF_TOKEN={SECRET} a", "message": f"password={SECRET}"}
    Path("old.json").write_text(json.dumps({"schema": 1, "results": [result]}))
    text = every_format(cli, "old.json")
    assert (SECRET in text, "HF_TOKEN=***" in text) == (False, True)


def test_a_matrix_stores_no_secret_in_its_page_its_cells_or_its_logs(cli, monkeypatch):
    monkeypatch.setenv("MY_SERVICE_KEY", SECRET)
    Path("mine.py").write_text(
        "import os\n"
        "def collate(features):\n"
        "    print('using', os.environ['MY_SERVICE_KEY'])\n"
        "    raise RuntimeError('refused: ' + os.environ['MY_SERVICE_KEY'])\n"
    )
    Path("my.toml").write_text(
        '[[cell]]\nname = "a"\ntarget = "mine.py:collate"\nmax_examples = 5\n'
        'settings.container = "list"\n'
        '[[cell]]\nname = "b"\ncommand = ["sh", "-c", "cat mine.txt", "--token", "in-the-file"]'
    )
    Path("mine.txt").write_text("a private record")
    done = cli("matrix", "my.toml", "--out", "out", "--jobs", 1)
    text = stored("out")
    assert "using ***" in Path("out/logs/a/rank-0.log").read_text()
    assert "refused: ***" in text
    assert [each for each in (SECRET, "in-the-file", "a private record") if each in text] == []
    assert "a private record" in done.output


@pytest.mark.parametrize("keeps", [False, True])
def test_the_users_text_is_shown_and_is_stored_only_on_request(cli, monkeypatch, keeps):
    warm_loops.use_forks(monkeypatch)
    crash = "print(TEXT[:19])\nraise ValueError(TEXT[20:39])\n"
    Path("train.py").write_text(OWN_DATA.read_text() + crash)
    options = ("--json", "out/run.json", *["--keep-text"] * keeps)
    done = cli("run", *options, "--", "1", "train.py")
    text = every_format(cli)
    as_ids = " ".join(map(str, b"he quick"))
    for private in ("the quick brown fox", "jumps over the lazy", as_ids):
        assert private in " ".join(done.output.split())
        assert (private in text) == keeps
    assert "It raised ValueError at train.py:" in text
    assert "1/48" in text
