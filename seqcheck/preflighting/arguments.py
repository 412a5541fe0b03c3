"""From a config's keys to the trainer that prepares the data, which saves and pushes nothing."""

import copy
import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import transformers

from seqcheck.core.case import Value
from seqcheck.preflighting import prompts
from seqcheck.preflighting.job_kinds import SAMPLING, trl_class
from seqcheck.preflighting.preparation import Build
from seqcheck.preflighting.problems import Problems
from seqcheck.tiny.models import CAUSAL, CLASSIFIER, tiny_model

# Of transformers' own arguments, only these affect batches.
_LOADER_ARGUMENTS = (
    "per_device_train_batch_size", "gradient_accumulation_steps", "num_train_epochs", "max_steps",
    "seed", "data_seed", "dataloader_drop_last", "group_by_length", "train_sampling_strategy",
    "length_column_name", "remove_unused_columns", "per_device_eval_batch_size",
)  # fmt: skip
_OF_SAMPLING = (
    "num_generations", "steps_per_generation", "generation_batch_size", "num_iterations",
    "max_completion_length", "chat_template_kwargs", "mask_truncated_completions", "loss_type",
    "scale_rewards", "importance_sampling_level", "normalize_advantages",
)  # fmt: skip
_NEED_THE_MODEL = (
    "model_init_kwargs", "trust_remote_code", "activation_offloading", "precompute_ref_log_probs",
    "router_aux_loss_coef", "sync_ref_model",
)  # fmt: skip
_OF_THE_MACHINE = re.compile(
    "bf16|fp16|tf32|deepspeed|fsdp|ddp_|torch_compile|parallelism|accelerator|hub|liger|local_rank|"
    "vllm|report_to|trackio|debug|log_level|logging_dir"
)


def _on_cpu(scratch: Path) -> dict[str, Any]:
    return {"output_dir": str(scratch), "use_cpu": True, "bf16": False, "report_to": []}


def check(kind: str, entries: Mapping[str, Any], scratch: Path, problems: Problems) -> None:
    """Lets TRL's config classes judge every key that does not depend on the machine."""
    import trl

    for config, fixed in ((trl_class(kind, "Config"), _on_cpu(scratch)), (trl.ModelConfig, {})):
        names = {f.name for f in fields(config) if f.init and not _OF_THE_MACHINE.search(f.name)}
        try:
            config(**copy.deepcopy({key: entries[key] for key in names & entries.keys()}) | fixed)
        except (ValueError, TypeError) as error:
            message = " ".join(str(error).split())[:600]
            problems.stop("settings refused", f"{config.__name__} refuses the config: {message}")


def builder(
    kind: str, entries: Mapping[str, Any], tokenizer: Any, model_config: Any, scratch: Path
) -> Build:
    config_class = trl_class(kind, "Config")
    own = {f.name for f in fields(config_class)}
    taken = own - {f.name for f in fields(transformers.TrainingArguments)} - {*_NEED_THE_MODEL}
    taken |= own.intersection(_LOADER_ARGUMENTS)
    if kind in SAMPLING:
        taken = own.intersection(_LOADER_ARGUMENTS + _OF_SAMPLING)
    arguments = {key: value for key, value in entries.items() if key in taken} | _on_cpu(scratch)

    def build(dataset: Any, changes: Mapping[str, Value]) -> Any:
        # The model is never run. TRL asks it only whether it has layers that need flat batches.
        model = tiny_model(CLASSIFIER if kind == "reward" else CAUSAL)
        if layers := getattr(model_config, "layer_types", None):
            model.config.layer_types = layers
        given = {**copy.deepcopy(arguments), **{k: v for k, v in changes.items() if k in own}}
        more = {"ref_model": tiny_model()} if kind in ("dpo", "kto") else {}
        # With a KL term, it would load a reference model.
        args = config_class(**given | ({"beta": 0.0} if kind in SAMPLING else {}))
        if kind in SAMPLING:
            dataset = prompts.tokenised(dataset, tokenizer, args, changes.get("dataset_num_proc"))
            more = {"reward_funcs": prompts.no_reward}
        return trl_class(kind, "Trainer")(
            model=model, args=args, train_dataset=dataset, processing_class=tokenizer, **more
        )

    return build
