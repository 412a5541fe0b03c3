"""`seqcheck run --device rehearsal`, and the forms of data that other trainers read."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
from verdicts import assert_clean, finding, rules
from warm_loops import TORCHRUN, edited

from seqcheck import Report
from seqcheck.command.runner import run
from seqcheck.stand_ins.device import PRETENDED_GPUS
from seqcheck.stand_ins.gpu.collectives import NCCL
from seqcheck.stand_ins.gpu.deepspeed_ops import PLAIN_ADAM
from seqcheck.stand_ins.gpu.flash_attention import FLASH_KERNELS


def on_two_gpus(folder, *edits):
    command = [*TORCHRUN, edited("hard_coded_cuda", folder, *edits), "{model}", "{data}"]
    return run(command, device="rehearsal", gpus=2, settings={"records": 8}, max_examples=1)


@pytest.mark.long
def test_a_job_for_gpus_is_judged_and_names_the_stand_ins_that_it_called(tmp_path):
    report = on_two_gpus(tmp_path)
    assert_clean(report)
    assert rules(report, "passed") >= {"documents-isolated", "gradient-matches", "dp-partition"}
    result = report.results[0]
    assert (result.device, str(result.layout)) == ("rehearsal", "dp=2")
    assert {PRETENDED_GPUS, NCCL, FLASH_KERNELS} <= {*result.stand_ins}
    assert PLAIN_ADAM not in result.stand_ins


@pytest.mark.long
def test_its_wrong_boundaries_are_found_through_the_plain_kernel(tmp_path):
    flattened = ("WithFlattening()", "WithFlattening(return_position_ids=False)")
    assert finding(on_two_gpus(tmp_path, *flattened), "documents-isolated")


@pytest.mark.long
def test_flash_attention_from_the_hub_is_the_plain_kernel(tmp_path):
    pytest.importorskip("kernels")
    report = on_two_gpus(tmp_path, '"flash_attention_2"', '"kernels-community/flash-attn3"')
    assert_clean(report)
    assert FLASH_KERNELS in report.results[0].stand_ins


def test_a_command_that_wants_a_gpu_is_told_of_the_flag(cli):
    done = cli(
        "run", "--device=cpu", "--", sys.executable, "-c", "import torch; torch.ones(1).cuda()"
    )
    assert done.exit_code == 2 and "--device rehearsal" in done.output


def test_what_cannot_be_pretended_is_an_error_that_names_it(cli):
    code = "import torch, transformer_engine.pytorch as te; te.Linear(2, 2)"
    cli("run", "--device=rehearsal", "--json=r.json", "--", sys.executable, "-c", code)
    (result,) = Report.load("r.json").results
    assert (result.status, result.cause) == ("error", "not pretended")


def test_a_launch_script_counts_the_gpus_with_nvidia_smi(cli):
    count = "echo $(nvidia-smi -L | wc -l) $(nvidia-smi --query-gpu=index --format=csv,noheader)."
    assert (
        "3 0 1 2." in cli("run", "--device=rehearsal", "--gpus=3", "--", "sh", "-c", count).output
    )


def test_a_cell_expects_a_commands_crash_only_by_its_words(cli):
    cell = 'command = ["sh", "-c", "echo no rows; exit 1"]\nfinds = [{ rule = "no-crash", says = '
    for says, code in (("no rows", 0), ("no labels", 2), ("", 2)):
        Path("m.toml").write_text(f'[[cell]]\nname = "a"\n{cell}"{says}" }}]')
        assert cli("matrix", "m.toml").exit_code == code


def test_each_form_holds_the_same_records(cli):
    Path("kept").mkdir()
    copy = "cp {data} {data:json} {data:parquet} {data:txt} {data:bin} {model}/token* kept"
    cli("run", "--allow-write=kept", "--", "sh", "-c", copy)
    by_suffix = {file.suffix: file for file in Path("kept").iterdir() if "token" not in file.name}
    records = [json.loads(line) for line in by_suffix[".jsonl"].read_text().splitlines()]
    assert len(records) == 50 and json.loads(by_suffix[".json"].read_text()) == records
    assert pyarrow.parquet.read_table(by_suffix[".parquet"]).to_pylist() == records
    texts = by_suffix[".txt"].read_text().splitlines()
    assert texts == [record["text"] for record in records]

    import jinja2
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("kept")
    ids = [id for text in texts for id in tokenizer.encode(text + tokenizer.eos_token)]
    assert np.fromfile(by_suffix[".bin"], "<u2").tolist() == ids
    template = json.loads(Path("kept/tokenizer_config.json").read_text())["chat_template"]
    assert "Hi" in jinja2.Template(template).render(messages=[{"role": "user", "content": "Hi"}])
