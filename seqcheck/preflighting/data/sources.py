"""Loads a config's training and evaluation data, as TRL's or alignment-handbook's scripts do."""

from dataclasses import replace
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.preflighting.config.trl_config import TrlConfig
from seqcheck.preflighting.data.data_loading import Data, DataReader
from seqcheck.preflighting.data.record_formats import UNKNOWN_FORMAT, Formats
from seqcheck.preflighting.inspection import BadData, WouldStop

EVALUATION = "evaluation data"
"""The target of the results about it."""
_IN_A_MIXTURE = {"id": "path", "config": "name", "split": "split", "columns": "columns"}


def load(config: TrlConfig, given: Any) -> tuple[Data | None, Data | None, bool]:
    """Return the training data, the evaluation data, and whether the job splits them at random.

    `given` takes the place of the config's training data.
    """
    inspection = config.inspection
    is_own = False
    if given is None and not (config.entries.get("datasets") or config.entries.get("dataset_name")):
        with inspection.noted():
            if own := _own_mixture(config):
                config = replace(config, entries=config.entries | own)
                is_own = True
                inspection.not_checked(
                    "your script's shares of each dataset: all records were read"
                )
    entries = config.entries
    train, test = (entries.get(f"dataset_{use}_split") or use for use in ("train", "test"))

    def loaded(kinds: tuple[str, ...], split: str, target: str, remedy: str) -> Data | None:
        """Load a split, or note why TRL cannot. `remedy` is the advice if it is missing."""
        loader = DataReader(Formats(kinds, entries.get("dataset_text_field", "text")), inspection)
        with inspection.noted():
            try:
                if given is not None:
                    return loader.given(given, split)
                return loader.configured(config, split, by_trl=not is_own)
            except BadData as error:
                if error.cause == UNKNOWN_FORMAT and config.foreign:
                    raise CannotCheck(
                        f"{error} If your script converts the records, give the result as --data."
                    ) from None
                inspection.stop(error.cause, str(error), target=target, rows=error.rows)
            except WouldStop as error:
                if given is not None:  # TRL never sees this data.
                    raise CannotCheck(str(error)) from None
                inspection.stop(error.cause, f"{error} {remedy}")
        return None

    data = loaded(config.kinds, train, "data", "Set dataset_train_split.")
    if data and data.form.has_stray_prompt and not is_own:
        inspection.stop(
            "prompt beside chats",
            f"In {data.name}, a prompt of text stands beside chats that already hold it. TRL takes "
            "any prompt column for the start of the chat, and stops. Remove it, or list the others "
            "under `columns` in `datasets`. The other results are for the data without it.",
        )
    evaluates = str(entries.get("eval_strategy") or "no") != "no"
    if given is not None or (is_own and not entries.get("test_split_size")):
        if evaluates:
            inspection.not_checked("the evaluation data")
    elif entries.get("datasets"):
        splits = ["train", "test"] if entries.get("test_split_size") else ["train"]
        for split in {train, *([test] if evaluates else [])}.difference(splits):
            inspection.stop(
                "missing split",
                f"The job asks for the split {split!r}, and a mixture of `datasets` has only "
                f"{splits}. test_split_size gives it a 'test'.",
            )
        return data, None, evaluates and "test" in splits
    elif evaluates and entries.get("dataset_name"):
        kinds = (data.form.kind,) if data else config.kinds
        remedy = "TRL stops on that. Set dataset_test_split, or eval_strategy: 'no'."
        return data, loaded(kinds, test, EVALUATION, remedy), False
    return data, None, False


def _own_mixture(config: TrlConfig) -> dict[str, Any]:
    """Translate `dataset_mixture`, or the older `dataset_mixer`, into TRL's `datasets`."""
    mixture = config.foreign.get("dataset_mixture")
    mixer = config.foreign.get("dataset_mixer")
    try:
        if mixture:
            parts = [
                {ours: part[theirs] for theirs, ours in _IN_A_MIXTURE.items() if part.get(theirs)}
                for part in mixture["datasets"]
            ]
            return {"datasets": parts, "test_split_size": mixture.get("test_split_size")}
        splits = [name for name in config.foreign.get("dataset_splits") or () if "train" in name]
        parts = [{"path": path, "split": s} for path in mixer or () for s in splits or ["train"]]
        return {"datasets": parts} if parts else {}
    except (AttributeError, KeyError, TypeError):
        raise CannotCheck(
            f"The mixture in {config.path} is in a form of your script's own. Give --data PATH."
        ) from None
