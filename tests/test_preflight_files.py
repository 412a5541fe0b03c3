"""Data and configs as people really save them, and as they get them wrong."""

import csv
import gzip
import io
import json
from pathlib import Path

import datasets
import pytest
from jobs import chat, data_pass, flagged, jsonl, split, words, write_job

import seqcheck
from seqcheck import Layout
from seqcheck.core import accelerate_config
from seqcheck.preflighting import config, data_files
from seqcheck.preflighting.problems import Problems
from seqcheck.targets.hf.tiny import tiny_tokenizer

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
    "utf16.jsonl": CLEAN.encode("utf-16"),
    "blank [lines].jsonl": ("\r\n" + CLEAN.replace("}\n", "}\r\n  \r\n")).encode(),
    "data.jsonl.gz": gzip.compress(CLEAN.encode("utf-8-sig")),
    "array.json": json.dumps(RECORDS, indent=2).encode(),
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    "data.csv": table().encode("utf-8-sig"),
    "excel.csv": ("sep=;\r\n" + table(";") + ";\r\n").encode(),
}
NOT_LOADED, MISREAD = ("no-crash", "file not loaded"), ("no-crash", "file misread")
IN_TRL = {"utf16.jsonl": NOT_LOADED, "excel.csv": MISREAD}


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
    assert [record for _, record in data_files.records(tmp_path / name)] == RECORDS
    warned = {IN_TRL[name]: ()} if name in IN_TRL else {}
    assert read(tmp_path, tmp_path / name) == (expected[0] | warned, *expected[1:])


def entry(loader, name, **more):
    return {"datasets": [{"path": loader, "data_files": name, **more}]}


def named(name):
    return {"datasets": [], "dataset_name": name}


WORDS = "prompt,completion\n t20;, t21;\n"
FILES = {
    "a.jsonl": CLEAN.encode(),
    "a[1].jsonl": CLEAN.encode(),
    "b.jsonl": jsonl([split(1, 1) | {"source": "b"}]).encode(),
    "utf16.jsonl": SAVED["utf16.jsonl"],
    "numbers.csv": b"prompt,completion\n t20;,007\n",
    "tabs/train.tsv": table("\t").encode(),
    "lists.csv": b'input_ids\n"[20, 21, 1]"\n',
    "none.csv": f"{WORDS} t20;,None\n".encode(),
    "rows.csv": f"{WORDS},\n".encode(),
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
    ("source", "finding", "says"),
    [
        (entry("json", "utf16.jsonl"), NOT_LOADED, "utf16.jsonl is saved as UTF-16"),
        (entry("json", "a[1].jsonl"), NOT_LOADED, "brackets"),
        (entry("json", ["a.jsonl", "b.jsonl"]), NOT_LOADED, "source"),
        (entry("json", "a.parquet"), NOT_LOADED, "a.parquet"),
        (entry("json", "a.jsonl", columns=[*RECORDS[0], "id"]), NOT_LOADED, "['id']"),
        (named("a.jsonl"), NOT_LOADED, "FileNotFoundError"),
        (named("saved"), NOT_LOADED, "save_to_disk"),
        (entry("csv", "numbers.csv"), MISREAD, "'007'. TRL gets a number, 7"),
        (entry("csv", "tabs/train.tsv"), MISREAD, "no column 'prompt'"),
        (entry("csv", "lists.csv"), MISREAD, "TRL gets text"),
        (entry("csv", "none.csv"), MISREAD, "On line 3 of none.csv, the completion"),
        (entry("csv", "rows.csv"), MISREAD, "2 records, and preflight finds 1"),
    ],
)
def test_a_file_that_trl_cannot_read_gets_a_warning(saved, source, finding, says):
    report = data_pass(saved, [], **source)
    (result,) = [result for result in report.results if result.rule == "no-crash"]
    assert (result.rule, result.cause, result.status, report.exit_code) == (*finding, "warned", 0)
    assert says in result.message and "as JSONL in UTF-8" in result.message


@pytest.mark.parametrize(
    "source", [entry("json", "a*.jsonl"), entry("parquet", "a.parquet"), named("tabs")]
)
def test_a_file_that_trl_reads_gets_no_warning(saved, source, monkeypatch):
    monkeypatch.chdir(saved)
    assert flagged(data_pass(saved, [], **source)) == {}


def test_a_config_in_utf16_gets_a_warning(tmp_path):
    job = write_job(tmp_path, RECORDS)
    job.write_text(job.read_text(), encoding="utf-16")
    report = seqcheck.preflight(job, tokenizer=tiny_tokenizer(), data_only=True)
    assert (flagged(report), report.exit_code) == ({("no-crash", "config not loaded"): ()}, 0)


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


def test_a_dataset_repository_is_loaded_by_name_and_config(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository/rows.jsonl").write_text(CLEAN)
    card = "---\nconfigs:\n- config_name: small\n  data_files: rows.jsonl\n---\n"
    (tmp_path / "repository/README.md").write_text(card)
    source = named("repository") | {"dataset_config": "small"}
    for streaming in (False, True):
        assert data_pass(tmp_path, [], dataset_streaming=streaming, **source).data.records == 3


def test_a_long_json_array_is_read_in_pieces_with_its_lines(tmp_path):
    records = [{"text": "é" * n, "n": 1.5e3} for n in range(0, 900_000, 30_001)]
    (tmp_path / "data.json").write_text(json.dumps(records, indent=1))
    assert (tmp_path / "data.json").stat().st_size > 2 * data_files.LONGEST_RECORD
    assert list(data_files.records(tmp_path / "data.json")) == [
        (2 + 4 * index, record) for index, record in enumerate(records)
    ]


GOOD = json.dumps(split(1, 1))
TOKENS = json.dumps({"input_ids": [20, 1], "labels": [20, 1]})


@pytest.mark.parametrize(
    ("name", "text", "says"),
    [
        ("a.jsonl", f"{GOOD}\n\n{GOOD[:-1]}\n", "Line 3 .* not valid JSON"),
        ("a.jsonl", f"{GOOD}\n[1]\n", "Line 2 .* It is a list"),
        ("a.jsonl", f"{GOOD}\n{GOOD.replace('prompt', 'promt')}", "Line 2 .* 'promt' be 'prompt'"),
        ("a.jsonl", '{"mesages": []}', "Line 1 .* 'mesages' be 'messages'"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "a", "completion": null}}', "Line 2 .* is null"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": 4, "completion": ""}}', "Line 2 .* is a number"),
        ("a.jsonl", jsonl([chat(1, 1)]).replace("content", "contnet", 1), "1 .* 'contnet' be"),
        ("a.jsonl", f"{TOKENS}\n{TOKENS.replace('20, ', '', 1)}", "Line 2 .* 1 input_ids"),
        ("a.jsonl", f'{GOOD}\n{{"prompt": "\udce9", "completion": ""}}', "Line 2 .* not UTF-8"),
        ("a.jsonl", f'{GOOD[:-1]}, "x": {"[" * 40}{"]" * 40}}}', "Line 1 .* nested more than 32"),
        ("a.jsonl", f"{GOOD}\n{'[' * 100_000}", "Line 2 .* nested more than 32"),
        ("a.jsonl", "\n", "no records"),
        ("a.json", f"[\n{GOOD},\n{GOOD}", "Line 3 .* cut short"),
        ("a.json", f"[\n{GOOD},\n{{oops}}]", "Line 3 .* not valid JSON"),
        ("a.csv", 'prompt,completion\n"a\nb",c\nd,e,f\n', "Line 4 .* 3 cells"),
        ("a.csv", 'prompt,completion\na,b\n"c,d\n', "Line 3 .* quote"),
        ("a.parquet", "text", "Cannot load the data"),
    ],
    ids=lambda value: value[:30],
)
def test_a_broken_record_is_named_by_line_and_cause(tmp_path, name, text, says):
    (tmp_path / name).write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(seqcheck.CannotCheck, match=says):
        read(tmp_path, tmp_path / name)


@pytest.mark.parametrize("start", [b'{"text": "', b'[{"text": "', b"text\n"])
def test_a_record_past_the_limit_is_refused_before_it_is_all_read(tmp_path, start):
    piece = gzip.compress(b"a" * 10_000_000)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(start) + piece * 300)
    with pytest.raises(seqcheck.CannotCheck, match="longer than 32,000,000"):
        list(data_files.records(tmp_path / "bomb.gz"))


def test_a_cut_gzip_file(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(SAVED["data.jsonl.gz"][:-20])
    with pytest.raises(seqcheck.CannotCheck, match="Cannot read the data file"):
        list(data_files.records(tmp_path / "a.jsonl.gz"))


def test_yaml_values_take_the_types_that_trl_gives_them(tmp_path):
    text = "learning_rate: 2e-5\r\npacking: 'no'\r\neval_strategy: no\r\nmax_length: '512'\r\n"
    (tmp_path / "a.yaml").write_text(text + "my_own_flag: 1", encoding="utf-8-sig")
    found = config.read(tmp_path / "a.yaml", Problems())
    assert found.entries == {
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
