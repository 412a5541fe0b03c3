"""Data and configs as people really save them, and as they get them wrong."""

import csv
import gzip
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
from jobs import chat, data_pass, flagged, jsonl, read_config, split, words, write_job
from verdicts import ROOT

import seqcheck
from seqcheck import Layout
from seqcheck.core import accelerate_config
from seqcheck.tiny.models import tiny_tokenizer

RECORDS = [split(2, 2), split(9, 1), {"prompt": ' "你好", \u2028नमस्ते\n', "completion": words(1)}]
CLEAN = jsonl(RECORDS)


def table(delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, RECORDS[0], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(RECORDS)
    return text.getvalue()


SAVED = {
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "blank [lines].jsonl": ("\r\n" + CLEAN.replace("}\n", "}\r\n  \r\n")).encode(),
    "data.jsonl.gz": gzip.compress(CLEAN.encode("utf-8-sig")),
    "no suffix": CLEAN.encode(),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "data.CSV": table().encode("utf-8-sig"),
    "data.csv.gz": gzip.compress(table().encode()),
}
NOT_LOADED, MISREAD, BROKEN = "file not loaded", "file misread", "broken record"


def read(folder, data):
    options = {"data": data, "rows": [1, 2, 3]}
    report = data_pass(folder, [], max_length=8, options=options)
    return flagged(report), report.data.views, report.data.tokens


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    result = read(tmp_path_factory.mktemp("clean"), datasets.Dataset.from_list(RECORDS))
    assert result[0] == {("has-supervision", "no target"): (2,)}
    return result


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_it_is_saved(tmp_path, expected, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path, tmp_path / name) == expected


def entry(loader, name, **more):
    return {"datasets": [{"path": loader, "data_files": name, **more}]}


def named(name):
    return {"datasets": [], "dataset_name": name}


FILES = {
    "a.jsonl": CLEAN.encode(),
    "a[1].jsonl": CLEAN.encode(),
    "a1.jsonl": CLEAN.encode(),
    "b.jsonl": jsonl([split(1, 1) | {"source": "b"}]).encode(),
    "tabs/train.tsv": table("\t").encode(),
}


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "tabs").mkdir()
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved")
    datasets.Dataset.from_list(RECORDS).to_parquet(tmp_path / "a.parquet")
    return tmp_path


@pytest.mark.parametrize(
    ("source", "says"),
    [
        (entry("json", "a[1].jsonl"), "brackets"),
        (entry("json", ["a.jsonl", "b.jsonl"]), "other columns"),
        (entry("json", "a.parquet"), "a.parquet"),
        (entry("json", "a.jsonl", columns=[*RECORDS[0], "id"]), "no column 'id'"),
        (named("a.jsonl"), "data_files: FILE"),
        (named("saved"), "to_parquet"),
    ],
)
def test_files_that_are_named_wrongly_for_trl(saved, source, says):
    (failure,) = data_pass(saved, [], **source).failures
    assert (failure.rule, failure.cause) == ("no-crash", NOT_LOADED) and says in failure.message


def test_the_library_does_not_find_the_files_that_preflight_refuses_by_name(saved):
    options = {"split": "train", "cache_dir": saved / "cache"}
    with pytest.raises(FileNotFoundError):
        datasets.load_dataset(str(saved / "a.jsonl"), **options)
    found = datasets.data_files.resolve_pattern("a[1].jsonl", str(saved))
    assert [Path(name).name for name in found] == ["a1.jsonl"]


def test_a_mixture_is_made_as_trl_makes_it(saved):
    (saved / "c.jsonl").write_text(jsonl([split(1, 1)] * 5 + [{"prompt": None}]))
    parts = [{"path": "json", "data_files": name, "fraction": 1} for name in ("a.jsonl", "c.jsonl")]
    report = data_pass(saved, [], datasets=parts)
    assert (report.data.records, report.exit_code) == (6, 0)


@pytest.mark.parametrize(
    "source", [entry("json", "a*.jsonl"), entry("parquet", "a.parquet"), named("tabs")]
)
def test_a_file_that_trl_reads_gets_no_warning(saved, source, monkeypatch):
    monkeypatch.chdir(saved)
    assert flagged(data_pass(saved, [], **source)) == {}


@pytest.mark.parametrize(
    ("name", "encoding", "says"),
    [
        ("job.yaml", "utf-16", "is UTF-16"),
        ("job.yaml", "cp1252", "not UTF-8"),
        ("ranks.yaml", "utf-16", "is UTF-16"),
        ("ds.json", "utf-8-sig", "byte-order mark"),
    ],
)
def test_a_config_that_cannot_be_decoded_fails(tmp_path, name, encoding, says):
    job = write_job(tmp_path, RECORDS, accelerate_config="ranks.yaml")
    job.write_text(job.read_text() + "# café")
    (tmp_path / "ds.json").write_text("{}")
    (tmp_path / "ranks.yaml").write_text(
        "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}"
    )
    (tmp_path / name).write_text((tmp_path / name).read_text(), encoding=encoding)
    (failure,) = seqcheck.preflight(job, tokenizer=tiny_tokenizer(), data_only=True).failures
    assert failure.cause == "config not loaded"
    assert name in failure.message and says in failure.message


def test_the_deepspeed_config_beside_an_accelerate_config_is_the_one_that_is_checked(tmp_path):
    (tmp_path / "launch").mkdir()
    (tmp_path / "launch/ds.json").write_text("{}", encoding="utf-8-sig")
    (tmp_path / "launch/ranks.yaml").write_text(
        "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}"
    )
    (failure,) = data_pass(tmp_path, RECORDS, accelerate_config="launch/ranks.yaml").failures
    assert failure.cause == "config not loaded" and "byte-order mark" in failure.message


def test_parquet_folders_and_saved_datasets(tmp_path, expected):
    dataset = datasets.Dataset.from_list(RECORDS)
    dataset.to_parquet(tmp_path / "data.parquet")
    datasets.DatasetDict(train=dataset).save_to_disk(tmp_path / "saved")
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/train-0.jsonl").write_text(jsonl(RECORDS[:1]))
    (tmp_path / "folder/train-1.jsonl").write_text(jsonl(RECORDS[1:]))
    (tmp_path / "folder/test.jsonl").write_text(CLEAN)
    before = sorted((tmp_path / "saved").rglob("*"))
    for name in ("data.parquet", "saved", "folder", "folder/train-*.jsonl"):
        assert read(tmp_path, tmp_path / name) == expected
    assert sorted((tmp_path / "saved").rglob("*")) == before


@pytest.mark.parametrize(("most", "is_whole"), [(2, False), (3, True)])
def test_a_stream_passes_only_if_all_of_it_was_seen(tmp_path, monkeypatch, most, is_whole):
    monkeypatch.setattr("seqcheck.preflighting.data.data_loading.MOST_STREAMED", most)
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/train.jsonl").write_text(jsonl([split(2, 2), split(3, 1), split(1, 3)]))
    job = named("folder") | {"dataset_streaming": True, "max_steps": 1}
    report = data_pass(tmp_path, [], **job)
    assert (report.data.records, report.exit_code) == (most, 0 if is_whole else 2)
    given = data_pass(tmp_path, [], options={"data": tmp_path / "folder/train.jsonl"}, **job)
    assert (given.data.records, given.exit_code) == (3, 0)


def test_a_dataset_repository_is_loaded_by_name_and_config(tmp_path):
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository/rows.jsonl").write_text(CLEAN)
    card = "---\nconfigs:\n- config_name: small\n  data_files: rows.jsonl\n---\n"
    (tmp_path / "repository/README.md").write_text(card)
    source = named("repository") | {"dataset_config": "small"}
    for streaming in (False, True):
        assert data_pass(tmp_path, [], dataset_streaming=streaming, **source).data.records == 3


NO_TRACE = """
import gzip, os, pathlib, sys, datasets, seqcheck
from jobs import jsonl, split, write_job
from seqcheck.tiny.models import tiny_tokenizer

records = [split(2, 2)] * 3
os.mkdir("folder")
pathlib.Path("folder/train.csv").write_text("prompt,completion\\n t20;, t21;\\n")
pathlib.Path("a.jsonl.gz").write_bytes(gzip.compress(jsonl(records).encode()))
datasets.Dataset.from_list(records).save_to_disk("saved")
part = {"path": "json", "data_files": "a.jsonl.gz", "fraction": 1}
folder = {"datasets": [], "dataset_name": "folder"}
stream = folder | {"dataset_streaming": True, "max_steps": 1}
for config, data in [({"datasets": [part]}, None), (folder, None), (stream, None), ({}, "saved")]:
    job = write_job(".", records, **config)
    before = {*pathlib.Path().rglob("*")}
    report = seqcheck.preflight(job, data=data, tokenizer=tiny_tokenizer(), data_only=True)
    assert report.exit_code == 0 and report.data.trained
    added = [path for path in {*pathlib.Path().rglob("*")} - before if path.is_file()]
    assert not added, added
"""


def test_nothing_is_left_beside_the_data_or_in_a_cache(tmp_path):
    """It takes a process of its own, since the libraries find their caches as they are imported."""
    folders = {name: str(tmp_path) for name in ("HF_HOME", "XDG_CACHE_HOME", "TMPDIR")}
    kept = {name: value for name, value in os.environ.items() if not name.endswith("_CACHE")}
    env = kept | folders | {"PYTHONPATH": f"{ROOT}:{ROOT}/tests/support"}
    subprocess.run([sys.executable, "-c", NO_TRACE], cwd=tmp_path, env=env, check=True, timeout=200)


GOOD = json.dumps(split(1, 1))
TOKENS = json.dumps({"input_ids": [20, 1], "labels": [20, 1]})
ROWS = "prompt,completion\n t20;, t21;\n"
BAD = [
    ("a.jsonl", CLEAN.encode("utf-16"), NOT_LOADED, "encoding is UTF-16. Save it as UTF-8"),
    ("a.jsonl", GOOD.encode("utf-16-le"), NOT_LOADED, "UTF-16"),
    ("a.jsonl", '{"text": "café"}'.encode("cp1252"), NOT_LOADED, "encoding is not UTF-8"),
    ("a.jsonl", f"{GOOD}\n{GOOD[:-1]}\n{GOOD}", NOT_LOADED, "not valid JSON"),
    ("a.jsonl", f'{GOOD[:-1]}, "x": {"[" * 900}{"]" * 900}}}', NOT_LOADED, "nested too deeply"),
    ("a.jsonl", "", NOT_LOADED, "no records"),
    ("a.jsonl.gz", SAVED["data.jsonl.gz"][:-20], NOT_LOADED, "cut short"),
    ("a.json", f"[{GOOD},]", NOT_LOADED, "trailing comma"),
    ("a.json", f'{{"rows": [{GOOD}]}}', MISREAD, "inside the key “rows”"),
    ("a.jsonl", '{"mesages": []}', "unknown format", "“mesages” be 'messages'"),
    ("a.jsonl", '{"prompt": "a"}', "unknown format", "GRPO or RLOO"),
    ("a.jsonl", '{"instruction": "a", "output": "b"}', "unknown format", "Alpaca form. Convert"),
    ("a.jsonl", '{"prompt": "a", "completion": [{}]}', "unknown format", "both as text"),
    ("a.jsonl", f"{GOOD}\n{GOOD.replace('prompt', 'promt')}", BROKEN, "record 2. Its prompt is"),
    ("a.jsonl", f'{GOOD}\n{{"prompt": 4, "completion": ""}}', BROKEN, "is a number"),
    ("a.jsonl", '{"text": "2024-01-01"}', BROKEN, "read as a date"),
    ("a.jsonl", f'{GOOD[:-1]}, "label": -1}}', BROKEN, "label is a number"),
    ("a.jsonl", jsonl([chat(1, 1)]).replace("content", "contnet", 1), BROKEN, "“contnet” be"),
    ("a.jsonl", f"{TOKENS}\n{TOKENS.replace('20, ', '', 1)}", BROKEN, "1 input_ids"),
    ("a.csv", ROWS.encode("utf-16"), NOT_LOADED, "encoding is UTF-16"),
    ("a.csv", "prompt;completion\na;b\n", MISREAD, "separator is a semicolon"),
    ("a.csv", "prompt;completion\na;b\nc, d;e\n", NOT_LOADED, "separator is a semicolon"),
    ("a.tsv", table("\t"), MISREAD, "separator is a tab"),
    ("a.csv", f"sep=,\n{ROWS}", MISREAD, "sep="),
    ("a.csv", f"My data\n{ROWS}", MISREAD, "title row"),
    ("a.csv", f"My data\nMay\n{ROWS}", NOT_LOADED, "title row"),
    ("a.csv", "chosen,rejected, prompt\na,b,c\n", MISREAD, "spaces around"),
    ("a.csv", "text,text\na,b\n", MISREAD, "twice"),
    ("a.csv", "text\nyes, and\nno, but\n", MISREAD, "wrong column"),
    ("a.csv", "id,text\n1,yes, and\n2,no, but\n", MISREAD, "wrong column"),
    ("a.csv", f"{ROWS}d,e,f\n", NOT_LOADED, "Line 3 has 3 cells"),
    ("a.csv", f'{ROWS}"c,d\n', NOT_LOADED, "quote is never closed"),
    ("a.csv", f'{ROWS}a,"b\nc,"d\n', MISREAD, "records are merged"),
    ("a.csv", "text\n007\n", MISREAD, "is a number, “7”"),
    ("a.csv", "text\n" + "a\n" * 10_000 + "007\n", MISREAD, "10,001 is “007”, and is read as “7”"),
    ("a.csv", f"{ROWS}a,None\n", MISREAD, "record 2. Its completion is null"),
    ("a.csv", f"{ROWS},\n", MISREAD, "Delete empty rows"),
    ("a.csv", 'input_ids\n"[20, 21, 1]"\n', MISREAD, "CSV has no lists"),
    ("a.csv", "a,b\nc,d\n", "unknown format", "the first line"),
    ("a.parquet", "text", NOT_LOADED, "not a whole Parquet file"),
]


@pytest.mark.parametrize(
    ("name", "content", "cause", "says"), BAD, ids=[f"{case[0]} {case[3]}" for case in BAD]
)
def test_a_file_that_trl_would_stop_on_or_misread(tmp_path, name, content, cause, says):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    report = data_pass(tmp_path, [], options={"data": tmp_path / name})
    (failure,) = report.results
    assert (failure.status, failure.rule, failure.cause) == ("failed", "no-crash", cause)
    assert says in failure.message and report.exit_code == 1


@pytest.mark.parametrize(
    "content",
    [
        "text,text.1\na,b\nc,d\n",
        "text,__index_level_0__\na,b\nc,d\n",
        "prompt,completion, text\na,b,c\nd,e,f\n",
        'text\n"  "\na\n',
    ],
)
def test_a_csv_file_that_only_looks_misread(tmp_path, content):
    (tmp_path / "a.csv").write_text(content)
    report = data_pass(tmp_path, [], options={"data": tmp_path / "a.csv"})
    assert (report.exit_code, report.data.records) == (0, 2)


@pytest.mark.parametrize(
    ("streaming", "misread"),
    [(False, 'text\n"a" b\n'), (True, 'text\n"a" b\n'), (True, "text\n1,000 men\n")],
)
def test_only_the_splits_in_use_must_be_read_rightly(tmp_path, streaming, misread):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/train.csv").write_text("text\n t20;\n")
    (tmp_path / "folder/test.csv").write_text(misread)
    job = named("folder") | {"dataset_streaming": streaming, "max_steps": 1}
    assert data_pass(tmp_path, [], **job).exit_code == 0
    (failure,) = data_pass(tmp_path, [], eval_strategy="steps", **job).failures
    assert (failure.target, failure.cause) == ("evaluation data", MISREAD)


def test_every_broken_record_is_named_under_the_verdict(cli):
    tiny_tokenizer().save_pretrained("words")
    write_job(".", [split(1, 1), {"prompt": "a"}] * 2)
    done = cli("preflight", "--config", "job.yaml", "--tokenizer", "words", "--json", "r.json")
    assert done.exit_code == 1 and done.stdout.startswith("DO NOT LAUNCH.")
    assert flagged(seqcheck.Report.load("r.json")) == {("no-crash", BROKEN): (2, 4)}


def test_a_script_of_the_users_may_convert_its_records(tmp_path):
    with pytest.raises(seqcheck.CannotCheck, match="If your script converts"):
        data_pass(tmp_path, [{"instruction": "a", "output": "b"}], my_own_flag=1)


def test_a_record_past_seqchecks_own_limit_is_no_fault_of_the_job(tmp_path):
    with pytest.raises(seqcheck.CannotCheck, match="longer than 32,000,000"):
        read(tmp_path, datasets.Dataset.from_list([{"text": "a" * 32_000_001}]))


def test_yaml_values_take_the_types_that_trl_gives_them(tmp_path):
    text = "learning_rate: 2e-5\r\npacking: 'no'\r\neval_strategy: no\r\nmax_length: '512'\r\n"
    (tmp_path / "a.yaml").write_text(text + "my_own_flag: 1", encoding="utf-8-sig")
    found = read_config(tmp_path / "a.yaml")
    assert found == {
        "learning_rate": 2e-5,
        "packing": False,
        "eval_strategy": "no",
        "max_length": 512,
    }
    assert (found.kinds, found.foreign) == (("sft",), {"my_own_flag": 1})


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("max_lenght: 8", "Did you mean 'max_length'"),
        ("max_length: 0", "from 1 up"),
        ("per_device_train_batch_size:", "a whole number"),
        ("packing: perhaps", "true or false"),
        ("packing_strategy: wraped", "Did you mean 'wrapped'"),
        ("packing: true\nbeta: 0.1", "only DPO or KTO"),
        ("distributed_type: FSDP", "--accelerate"),
        ("seed: !!python/object/apply:os.mkdir [ran]", "not valid YAML"),
        (LAUGHS, "aliases"),
        ("- a", "no YAML object"),
        ("seed: 1", "no dataset_name"),
        ("dataset_name: absent.jsonl", "no file or folder absent.jsonl"),
        ("datasets: [{path: json, data_file: a}]", "Did you mean 'data_files'"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_config_gets_one_message_and_exit_code_2(cli, text, says):
    Path("job.yaml").write_text(text)
    done = cli("preflight", "--config", "job.yaml")
    assert (done.exit_code, "Traceback" in done.output) == (2, False)
    assert says in done.output and not Path("ran").exists()


def test_a_tokenizers_own_code_runs_only_when_the_caller_asks(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "m"))
    tiny_tokenizer().save_pretrained("words")
    Path("words/mine.py").write_text(
        "import pathlib, transformers\npathlib.Path('ran').touch()\n"
        "class Mine(transformers.PreTrainedTokenizerFast): pass"
    )
    saved = json.loads(Path("words/tokenizer_config.json").read_text())
    saved |= {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": [None, "mine.Mine"]}}
    Path("words/tokenizer_config.json").write_text(json.dumps(saved))
    write_job(".", RECORDS, model_name_or_path="words", trust_remote_code=True)
    words = ("preflight", "--config", "job.yaml", "--data-only")
    refused = cli(*words)
    assert "--trust-remote-code" in refused.output and not Path("ran").exists()
    assert cli(*words, "--trust-remote-code").exit_code == 0 and Path("ran").exists()


@pytest.mark.parametrize(
    ("text", "layout", "engine"),
    [
        ("distributed_type: NO", Layout(), "ddp"),
        ("distributed_type: MULTI_GPU\nnum_processes: '8'\nnum_machines: 2", Layout(dp=8), "ddp"),
        (
            "distributed_type: FSDP\nfsdp_config: {fsdp_version: 2}\nnum_processes: 8\n"
            "parallelism_config: {parallelism_config_cp_size: 2, parallelism_config_cp_backend: t,"
            " parallelism_config_dp_shard_size: 4}",
            Layout(dp=4, cp=2),
            "fsdp2",
        ),
        ("distributed_type: DEEPSPEED\ndeepspeed_config: {zero_stage: 1}", Layout(), "zero1"),
        (
            "distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}",
            Layout(),
            "zero3",
        ),
    ],
)
def test_an_accelerate_config(tmp_path, text, layout, engine):
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}', encoding="utf-8-sig")
    (tmp_path / "a.yaml").write_text(text)
    found = accelerate_config.read(tmp_path / "a.yaml")
    assert (found.layout, found.engine) == (layout, engine)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("num_proceses: 2", "Did you mean 'num_processes'"),
        ("parallelism_config: {sp_size: 2}", "parallelism_config_sp_size"),
        ("num_processes: 3\nparallelism_config: {parallelism_config_sp_size: 2}", "multiply to 2"),
        ("num_processes: 8\nparallelism_config: {parallelism_config_cp_size: 2}", "multiply to 2"),
        ("deepspeed_config: {deepspeed_config_file: absent.json}", "Cannot read the DeepSpeed"),
    ],
)
def test_a_bad_accelerate_config(tmp_path, text, says):
    (tmp_path / "a.yaml").write_text(f"distributed_type: DEEPSPEED\n{text}")
    with pytest.raises(seqcheck.CannotCheck, match=says):
        accelerate_config.read(tmp_path / "a.yaml")


@pytest.mark.parametrize(("steps", "code"), [("auto", 0), (2, 0), (4, 1)])
def test_deepspeeds_file_must_agree_with_trls(tmp_path, steps, code):
    (tmp_path / "ds.json").write_text(json.dumps({"gradient_accumulation_steps": steps}))
    report = data_pass(tmp_path, RECORDS, deepspeed="ds.json", gradient_accumulation_steps=2)
    assert report.exit_code == code
