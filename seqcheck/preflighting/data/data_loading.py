"""Loads a job's data as TRL's or alignment-handbook's scripts do, and checks every record."""

import copy
import glob
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import datasets
from datasets.exceptions import DatasetGenerationError

from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.preflighting.config.trl_config import TrlConfig
from seqcheck.preflighting.data import misreading
from seqcheck.preflighting.data.record_formats import (
    UNKNOWN_FORMAT,
    BadRecord,
    Form,
    Formats,
    TooLong,
)
from seqcheck.preflighting.diagnosis import chain_of, library_said, of_error
from seqcheck.preflighting.inspection import BadData, Inspection, WouldStop
from seqcheck.targets.driver import at_least

MOST_STREAMED = 100_000
NOT_LOADED = "file not loaded"
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")
_BY_SUFFIX = {".csv": "csv", ".tsv": "csv", ".parquet": "parquet", ".arrow": "arrow"}
_SUFFIXES = {".json", ".jsonl", ".gz", *_BY_SUFFIX}
_CSV_TYPES = (
    " In CSV, an empty cell and words such as None or NA are read as null, and a column of digits "
    "as numbers. Delete empty rows, or save it as JSONL."
)
EVALUATION = "evaluation data"
"""The target of the results about it."""
_IN_A_MIXTURE = {"id": "path", "config": "name", "split": "split", "columns": "columns"}


@dataclass(frozen=True)
class Data:
    dataset: Any
    form: Form
    name: str


@dataclass
class DataReader:
    formats: Formats
    inspection: Inspection
    form: Form | None = None
    """The format of the first record that was read, which all others must have."""

    def given(self, data: Any, split: str = "train") -> Data:
        """Load `data`: a file, a folder, a pattern, a hub name, or a dataset that is loaded."""
        if isinstance(data, datasets.Dataset | datasets.IterableDataset | dict):
            name = "the dataset"
            dataset = self._records(data, name, split)
        elif isinstance(data, str | Path):
            name = str(data)
            dataset = self.by_name(name, name, {}, split)
        else:
            raise CannotCheck(f"data is a path or a Dataset, not a {type(data).__name__}.")
        return self._data(self._checked(dataset, name), name)

    def configured(self, config: TrlConfig, split: str, *, by_trl: bool = True) -> Data:
        """Load the data that a config names.

        Without `by_trl`, a script of the user's loads the data, so a name may be any path.
        """
        if mixture := config.get("datasets"):
            return self._mixture(config, mixture, by_trl)
        if not (name := config.get("dataset_name")):
            raise CannotCheck(f"{config.path} has no dataset_name or datasets. Give --data PATH.")
        if not re.fullmatch(r"[\w.]+", split):
            raise WouldStop(
                "missing split", f"TRL takes a split by its name, and not as {split!r}."
            )
        options = {
            "name": config.get("dataset_config"),
            "streaming": config.get("dataset_streaming"),
        }
        dataset = self._load(name, str(config.find(name)), options, split)
        return self._data(self._checked(dataset, name), name)

    def _mixture(self, config: TrlConfig, mixture: Any, by_trl: bool) -> Data:
        import trl
        from trl.scripts.utils import DatasetConfig

        if not isinstance(mixture, list) or not all(
            isinstance(part, dict) and isinstance(part.get("path"), str) for part in mixture
        ):
            raise CannotCheck(f"In {config.path}, datasets must list entries that have a path.")
        keys = [field.name for field in fields(DatasetConfig)]
        for key in {key for part in mixture for key in part}.difference(keys):
            raise unknown(f"key of a dataset in {config.path},", str(key), keys)
        names = [str(part.get("data_files") or part["path"]) for part in mixture]
        # With fractions, TRL never reads some records, so only those of the mixture are checked.
        has_fractions = any(part.get("fraction") is not None for part in mixture)
        parts = []
        for name, part in zip(names, mixture, strict=True):
            dataset = self._mixture_part(config, part, name, by_trl)
            parts.append(dataset if has_fractions else self._checked(dataset, name))
        label = " and ".join(names)
        streams = bool(config.get("streaming"))
        # TRL's own function mixes them. It is handed the parts, since it takes no cache_dir.
        with _loading(label), patch.object(datasets, "load_dataset", side_effect=parts):
            mixed = trl.get_dataset(trl.DatasetMixtureConfig(list(mixture), streaming=streams))
        if has_fractions:
            self._checked(mixed["train"], label)
        return self._data(mixed["train"], label)

    def _mixture_part(
        self, config: TrlConfig, part: dict[str, Any], name: str, by_trl: bool
    ) -> Any:
        path = part["path"] if part["path"] in _BUILDERS else str(config.find(part["path"]))
        split = part.get("split", "train")
        options = {key: part.get(key) for key in ("name", "data_dir", "data_files")}
        options["split"] = split
        if path in _BUILDERS and options["data_files"] and "://" not in name:
            folder = options.pop("data_dir") or ""
            options["data_files"] = _found(config, folder, options["data_files"])
        else:
            options["streaming"] = config.get("streaming")
        load = self._load if by_trl else self.by_name
        dataset = load(name, path, options, split)
        columns = part.get("columns")
        if missing := [each for each in columns or () if each not in dataset.column_names]:
            why = f"It has no column {missing[0]!r}. Mend `columns`."
            raise BadData(NOT_LOADED, f"stop on {name}", why)
        return dataset.select_columns(columns) if columns else dataset

    def by_name(self, name: str, source: str, options: dict[str, Any], split: str) -> Any:
        """Load a name that TRL is not given. Files are loaded as if a config listed them."""
        path = Path(source)
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            with _loading(name):
                return self._records(datasets.load_from_disk(source), name, split)
        if not path.is_file() and (path.exists() or not glob.has_magic(source)):
            return self._load(name, source, options, split)
        files = _matching(source)
        suffixes = [suffix.lower() for suffix in Path(files[0]).suffixes[-2:]]
        builder = next((_BY_SUFFIX[each] for each in suffixes if each in _BY_SUFFIX), "json")
        return self._load(name, builder, {"data_files": [*map(glob.escape, files)]}, "train")

    def _load(self, name: str, path: str, options: dict[str, Any], split: str) -> Any:
        """Call `load_dataset` as TRL's scripts do, and return the records of `split`."""
        options = {key: value for key, value in options.items() if value}
        if path not in _BUILDERS:
            _require_a_dataset(path)
        is_local = (path in _BUILDERS or Path(path).exists()) and "://" not in name
        if is_local:
            # The library keeps a copy of the records. Only a download belongs in its usual cache.
            options["cache_dir"] = str(self.inspection.scratch)
        if not at_least("datasets", "4.0.0"):  # 4.0.0 dropped datasets that bring code.
            options["trust_remote_code"] = False
        self.inspection.announce(f"loading {name}")
        with _loading(name, is_local=is_local):
            try:
                loaded = datasets.load_dataset(path, **options)
            except DatasetGenerationError as error:
                if is_local and "fields in line" in str(error.__cause__):
                    self._check_header(name, path, options)
                raise
        dataset = self._records(loaded, name, split)
        if is_local and dataset.builder_name == "csv":
            # A stream reads no other split, and writes no second copy.
            again = options | {"split": split, "streaming": True}
            load = partial(datasets.load_dataset, path, **again)
            with _loading(name):
                misreading.check_csv_text(dataset, self._wanted(dataset), name, load)
        return dataset

    def _check_header(self, name: str, path: str, options: dict[str, Any]) -> None:
        """Raise `BadData` if the header explains why the lines of a CSV file differ in width."""
        with suppress(DatasetGenerationError, ValueError):
            lenient = options | {"on_bad_lines": "skip", "nrows": misreading.FIRST_ROWS}
            loaded = datasets.load_dataset(path, **lenient)
            head = next(iter(loaded.values())) if isinstance(loaded, dict) else loaded
            if why := misreading.in_header(head, self._wanted(head)):
                raise BadData(NOT_LOADED, f"stop on {name}", why)

    def _records(self, dataset: Any, name: str, split: str) -> Any:
        """Return the split as a `Dataset`, or raise `BadData` if its first records were misread."""
        if isinstance(dataset, dict):
            if split not in dataset:
                message = f"{name} has no split {split!r}, only {[*dataset]}."
                raise WouldStop("missing split", message)
            dataset = dataset[split]
        if isinstance(dataset, datasets.IterableDataset):
            # A stream is read only now, and may be far away.
            with _loading(name, is_local=Path(name).exists()):
                info = datasets.DatasetInfo(builder_name=dataset.builder_name)
                dataset = start_of(dataset, self.inspection, info)
        dataset = dataset.with_format(None)
        with _loading(name):
            misreading.check_start(dataset, self._wanted(dataset), name)
        return dataset

    def _wanted(self, dataset: Any) -> set[str]:
        """Return the columns that the trainer would use. A fault in any other does no harm."""
        if self.form:
            return set(self.form.columns)
        return self.formats.columns_of(dataset.column_names)

    def _checked(self, dataset: Any, name: str) -> Any:
        """Return the dataset, or raise `BadData` if any of its records is broken."""
        broken = []
        why = ""
        with _loading(name):
            for number, record in enumerate(dataset, start=1):
                self.form = self.form or self.formats.form_of(record, name)
                try:
                    self.form.check(record)
                except TooLong as error:  # That limit is seqcheck's, and not TRL's.
                    raise CannotCheck(f"Record {number:,} of {name}: {error}") from None
                except BadRecord as error:
                    broken.append(number)
                    why = why or str(error)
                if number % 1000 == 0:
                    self.inspection.progress(f"reading {name}", number, len(dataset))
        if broken:
            is_csv = dataset.builder_name == "csv"
            remedy = _CSV_TYPES if is_csv else " Mend or remove each such record."
            raise BadData(
                misreading.MISREAD if is_csv else "broken record",
                f"stop on or misread {len(broken):,} of the {len(dataset):,} records of {name}",
                f"The first is record {broken[0]:,}. {why}{remedy}",
                tuple(broken),
            )
        return dataset

    def _data(self, dataset: Any, name: str) -> Data:
        if self.form is None or not len(dataset):
            raise BadData(NOT_LOADED, f"stop on {name}", "It has no records.")
        if self.form.has_stray_prompt:
            dataset = dataset.remove_columns("prompt")
        return Data(dataset, self.form, name)


def start_of(stream: Iterable[Any], inspection: Inspection, info: Any = None) -> Any:
    """Return the first records of a stream as a `Dataset`. If it has more, the job cannot pass."""
    rows = list(islice(stream, MOST_STREAMED + 1))
    if rows[MOST_STREAMED:]:
        rows.pop()
        inspection.bar_a_pass(
            f"Only the stream's first {MOST_STREAMED:,} records were seen. To check them all, "
            "give its records as a file with --data, or as data= in Python."
        )
    return datasets.Dataset.from_list(rows, info=info)


def _found(config: TrlConfig, folder: str, given: Any) -> Any:
    """Return `data_files` in the shape in which it was given, with each name as it is found."""
    if isinstance(given, dict):
        return {split: _found(config, folder, names) for split, names in given.items()}
    if isinstance(given, list):
        return [_found(config, folder, name) for name in given]
    path = config.find(Path(folder, str(given)))
    if not path.is_file():
        _matching(str(path))
        return str(path)
    if re.search(r"\[.+\]", str(given)):
        why = "The brackets in its name are read as a pattern. Rename it."
        raise BadData(NOT_LOADED, f"not find {given}", why)
    return glob.escape(str(path))


def _matching(pattern: str) -> list[str]:
    found = [pattern] if Path(pattern).is_file() else glob.glob(pattern, recursive=True)
    if not found:
        raise CannotCheck(f"There is no file {pattern}.")
    return sorted(found)


def _require_a_dataset(source: str) -> None:
    """Refuse a path that is no folder, which `datasets` would take for a name on the hub."""
    path = Path(source)
    if path.is_file() or (not path.exists() and glob.glob(source, recursive=True)):
        raise BadData(
            NOT_LOADED,
            f"stop on {source}",
            "It takes a folder or a hub name there, and not a file. "
            "Write `datasets: [{path: json, data_files: FILE}]`, with csv or parquet for json if "
            "it is one. If a script of your own loads it, give it as --data.",
        )
    looks_local = _SUFFIXES.intersection(path.suffixes) or path.is_absolute()
    if not path.exists() and (looks_local or source.count("/") > 1):
        raise CannotCheck(f"There is no file or folder {source}.")


@contextmanager
def _loading(name: str, *, is_local: bool = True) -> Iterator[None]:
    """Turn the library's error into a failure of the job, unless this machine is at fault."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)  # The library logs each error before it raises it.
    try:
        yield
    except CannotCheck:
        raise
    except Exception as error:
        if found := re.match(r"(?:Unknown|Bad) split\W+(\w+)\W.*(\[.*\])", str(error)):
            message = f"{name} has no split {found[1]!r}, only {found[2]}."
            raise WouldStop("missing split", message) from None
        said = library_said(error)
        is_read = is_local or isinstance(error, DatasetGenerationError)
        if not is_read or any(map(_is_of_the_machine, chain_of(error))):
            raise CannotCheck(f"Cannot load the data {name}. {said}") from None
        raise BadData(NOT_LOADED, f"stop on {name}", f"{of_error(error)}\n{said}") from None
    finally:
        logging.disable(level)


def _is_of_the_machine(error: BaseException) -> bool:
    """True for a full disk, a denied permission, a lack of memory or a missing package."""
    if isinstance(error, OSError):
        return error.errno is not None or "disk space" in str(error)
    return isinstance(error, MemoryError | ImportError)


def load(config: TrlConfig, given: Any) -> tuple[Data | None, Data | None, bool]:
    """Return the training data, the evaluation data, and whether the job splits them at random.

    `given` takes the place of the config's training data.
    """
    inspection = config.inspection
    is_own = False
    if given is None and not (config.get("datasets") or config.get("dataset_name")):
        with inspection.noted():
            if own := _own_mixture(config):
                config = copy.copy(config)
                config.update(own)
                is_own = True
                inspection.not_checked(
                    "your script's shares of each dataset: all records were read"
                )
    train, test = (config.get(f"dataset_{use}_split") or use for use in ("train", "test"))

    def loaded(kinds: tuple[str, ...], split: str, target: str, remedy: str) -> Data | None:
        """Load a split, or note why TRL cannot. `remedy` is the advice if it is missing."""
        loader = DataReader(Formats(kinds, config.get("dataset_text_field", "text")), inspection)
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
    evaluates = str(config.get("eval_strategy") or "no") != "no"
    if given is not None or (is_own and not config.get("test_split_size")):
        if evaluates:
            inspection.not_checked("the evaluation data")
    elif config.get("datasets"):
        splits = ["train", "test"] if config.get("test_split_size") else ["train"]
        for split in {train, *([test] if evaluates else [])}.difference(splits):
            inspection.stop(
                "missing split",
                f"The job asks for the split {split!r}, and a mixture of `datasets` has only "
                f"{splits}. test_split_size gives it a 'test'.",
            )
        return data, None, evaluates and "test" in splits
    elif evaluates and config.get("dataset_name"):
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
