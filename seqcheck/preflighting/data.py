"""Finds a job's training data, checks every record, and loads it as a `Dataset`."""

import glob
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
from datasets.data_files import DataFilesDict, get_data_patterns

from seqcheck.checking.session import Progress
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.result import Result
from seqcheck.preflighting import data_files, trl_loading
from seqcheck.preflighting.config import TrlConfig
from seqcheck.preflighting.problems import WouldStop
from seqcheck.preflighting.record_formats import BadRecord, Form, as_json, described
from seqcheck.targets.driver import at_least

MOST_STREAMED = 100_000
_SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".parquet"}


@dataclass(frozen=True)
class Data:
    dataset: Any
    form: Form
    name: str
    streamed: bool = False
    """These are only the first records of a stream."""
    file: Path | None = None
    """The text file that holds all the records, if one does."""

    def place(self, index: int) -> str:
        """Lines are not kept for every record, so the file is read again to find this one's."""
        if self.file is None:
            return f"record {index + 1}"
        line, _ = next(islice(data_files.records(self.file), index, None))
        return f"line {line} of {self.file}"


class Loader:
    def __init__(self, kinds: Sequence[str], text_field: str, scratch: Path, progress: Progress):
        self.kinds, self.text_field = kinds, text_field
        self.scratch, self.progress = scratch, progress
        self.form: Form | None = None
        self.streamed = False
        self.counts: dict[Path, int] = {}
        """The number of records in each text file."""
        self.warnings: list[Result] = []
        """Of the files that TRL would stop on or misread."""

    def given(self, data: Any, split: str = "train") -> Data:
        """`data` is a file, a folder, a pattern, a hub name, or a dataset that is loaded."""
        if isinstance(data, datasets.Dataset | datasets.IterableDataset | dict):
            return self._data([self._checked(data, "the dataset", split)], "the dataset")
        if not isinstance(data, str | Path):
            raise CannotCheck(f"data is a path or a Dataset, not a {type(data).__name__}.")
        try:
            return self._data([self._named(str(data), split, in_config=False)], str(data))
        except WouldStop as error:  # TRL never sees this data.
            raise CannotCheck(str(error)) from None

    def configured(self, config: TrlConfig, split: str) -> Data:
        entries = config.entries
        if mixture := entries.get("datasets"):
            return self._mixture(config, mixture)
        if not (name := entries.get("dataset_name")):
            raise CannotCheck(f"{config.path} has no dataset_name or datasets. Give --data PATH.")
        if not re.fullmatch(r"[\w.]+", split):
            raise WouldStop(
                "missing split", f"TRL takes a split by its name, and not as {split!r}."
            )
        dataset = self._named(
            str(config.find(name)),
            split,
            name=entries.get("dataset_config"),
            streaming=entries.get("dataset_streaming"),
        )
        return self._data([dataset], name)

    def _mixture(self, config: TrlConfig, mixture: Any) -> Data:
        import trl
        from trl.scripts.utils import DatasetConfig

        if not isinstance(mixture, list) or not all(
            isinstance(part, dict) and isinstance(part.get("path"), str) for part in mixture
        ):
            raise CannotCheck(f"In {config.path}, datasets must list entries that have a path.")
        names = [field.name for field in fields(DatasetConfig)]
        for key in {key for part in mixture for key in part}.difference(names):
            raise unknown(f"key of a dataset in {config.path},", str(key), names)
        label = " and ".join(str(part.get("data_files") or part["path"]) for part in mixture)
        if any(part.get("fraction") is not None for part in mixture):
            with _loading(label):
                mixed = trl.get_dataset(trl.DatasetMixtureConfig(datasets=list(mixture)))
            return self._data([self._checked(mixed, label)], label)
        return self._data([self._mixture_part(config, part) for part in mixture], label)

    def _mixture_part(self, config: TrlConfig, part: dict[str, Any]) -> Any:
        path, split, given = part["path"], part.get("split", "train"), part.get("data_files")
        if path not in ("json", "csv", "parquet") or not given or "://" in str(given):
            options: Any = {key: part.get(key) for key in ("name", "data_dir", "data_files")}
            options["streaming"] = config.entries.get("streaming")
            return self._named(str(config.find(path)), split, part.get("columns"), **options)
        given = _split_of(given, split, path) if isinstance(given, dict) else given
        listed = given if isinstance(given, list) else [given]
        patterns = [str(config.find(str(Path(part.get("data_dir") or "", n)))) for n in listed]
        paths = [file for pattern in patterns for file in _matching(pattern)]
        return self._files(paths, part.get("columns"), path=path, data_files=patterns)

    def _data(self, parts: list[Any], name: str) -> Data:
        dataset = _joined(parts, name)
        if self.form is None or not dataset:
            raise CannotCheck(f"There are no records in {name}.")
        if self.form.has_stray_prompt:
            dataset = dataset.remove_columns("prompt")
        file = next((path for path, count in self.counts.items() if count == len(dataset)), None)
        return Data(dataset, self.form, name, self.streamed, file)

    def _named(
        self, source: str, split: str, columns: Any = None, in_config: bool = True, **options: Any
    ) -> Any:
        """TRL passes a name in its config to `load_dataset` as it is. It never sees `--data`."""
        path, options = Path(source), {key: value for key, value in options.items() if value}
        if path.is_file() or (glob.has_magic(source) and not path.exists()):
            paths = _matching(source)
            if in_config:
                _split_of({"train": paths}, split, source)
                return self._files(paths, columns, path=source, split=split)
            names = [glob.escape(str(file)) for file in paths]
            return self._files(paths, None, path=data_files.format_of(paths[0]), data_files=names)
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            with _loading(source):
                saved = self._checked(datasets.load_from_disk(source), source, split, columns)
            if in_config:
                loaded = trl_loading.load(self.scratch, columns, path=source, split=split)
                self._agrees(loaded, source, len(saved), [])
            return saved
        if path.is_dir() and not options and not (path / "README.md").exists():
            with _loading(source):
                root = str(path.resolve())
                splits = DataFilesDict.from_patterns(get_data_patterns(root), root)
            if paths := [p for p in map(Path, splits.get(split, ())) if _SUFFIXES & {*p.suffixes}]:
                return self._files(paths, columns, path=root, split=split)
        looks_local = {*_SUFFIXES, ".gz"} & {*path.suffixes}
        if not path.exists() and (looks_local or path.is_absolute() or source.count("/") > 1):
            raise CannotCheck(f"There is no file or folder {source}.")
        if not at_least("datasets", "4.0.0"):  # 4.0.0 dropped datasets that bring code.
            options["trust_remote_code"] = False
        self.progress(f"loading {source}", 0, 0)
        with _loading(source):
            loaded = datasets.load_dataset(source, split=split, **options)
            return self._checked(loaded, source, split, columns)

    def _files(self, paths: list[Path], columns: Any, **call: Any) -> Any:
        """`call` holds the arguments that TRL would pass to `load_dataset` for these files."""
        name, formats = " and ".join(map(str, paths[:3])), [*map(data_files.format_of, paths)]
        # The records are checked first, since `datasets` has no limits and names no line.
        copies = [self._checked_copy(path, columns) for path in paths]
        texts = [path for path in paths if path in self.counts]
        loaded = trl_loading.load(self.scratch, columns, **call)
        # TRL's dataset saves a second load. Not for CSV, where it guesses the type of each column.
        usable = {*formats} == {getattr(loaded, "builder_name", None)} != {"csv"}
        if usable and not texts:
            return self._checked(loaded, name)
        parts = (self._read(path, copy, columns) for path, copy in zip(paths, copies, strict=True))
        if texts == paths:
            agrees = self._agrees(loaded, name, sum(self.counts[path] for path in paths), texts)
            return loaded if usable and agrees else _joined([*parts], name)
        dataset = _joined([*parts], name)
        self._agrees(loaded, name, len(dataset), texts)
        return dataset

    def _agrees(self, loaded: Any, name: str, count: int, texts: list[Path]) -> bool:
        warning = self.form and trl_loading.compare(loaded, name, count, self.form, texts)
        self.warnings += [warning] if warning else []
        return not warning

    def _checked_copy(self, path: Path, columns: Any) -> Path:
        """A copy that `datasets` can read, whatever the file's name, encoding or separator."""
        copy, count = Path(tempfile.mkdtemp(dir=self.scratch), "data"), 0
        if data_files.format_of(path) == "parquet":
            copy.symlink_to(path.resolve())
            return copy
        with copy.open("wb") as file:
            for count, (line, record) in enumerate(data_files.records(path), start=1):
                try:
                    if not isinstance(record, dict):
                        raise BadRecord(f"It is {described(record)}. A record is an object.")
                    if columns:
                        record = {key: record[key] for key in columns if key in record}
                    file.write(as_json(record))
                    self._check(record)
                except BadRecord as error:
                    raise data_files.broken(path, line, error) from None
                if count % 1000 == 0:
                    self.progress(f"reading {path}", count, 0)
        self.counts[path] = count
        return copy

    def _read(self, path: Path, copy: Path, columns: Any) -> Any:
        with _loading(str(path), path if path in self.counts else None):
            if path not in self.counts:
                loaded = datasets.Dataset.from_parquet(str(copy), cache_dir=str(self.scratch))
                return self._checked(loaded, str(path), columns=columns)
            if self.counts[path]:
                return datasets.Dataset.from_json(str(copy), cache_dir=str(self.scratch))
        return None

    def _checked(self, dataset: Any, name: str, split: str = "train", columns: Any = None) -> Any:
        if isinstance(dataset, dict):
            dataset = _split_of(dataset, split, name)
        if columns:
            dataset = dataset.select_columns(columns)
        if isinstance(dataset, datasets.IterableDataset):
            dataset = datasets.Dataset.from_list(list(islice(dataset, MOST_STREAMED)))
            self.streamed |= len(dataset) == MOST_STREAMED
        dataset = dataset.with_format(None)
        for number, record in enumerate(dataset, start=1):
            try:
                self._check(record)
            except BadRecord as error:
                raise CannotCheck(f"Record {number} of {name} is broken. {error}") from None
            if number % 1000 == 0:
                self.progress(f"reading {name}", number, len(dataset))
        return dataset

    def _check(self, record: dict[str, Any]) -> None:
        self.form = self.form or Form.of(record, self.kinds, self.text_field)
        self.form.check(record)


def _split_of(splits: dict[str, Any], split: str, name: str) -> Any:
    if split not in splits:
        raise WouldStop("missing split", f"{name} has no split {split!r}, only {[*splits]}.")
    return splits[split]


def _matching(pattern: str) -> list[Path]:
    found = [pattern] if Path(pattern).is_file() else glob.glob(pattern, recursive=True)
    if not found:
        raise CannotCheck(f"There is no file {pattern}.")
    return sorted(map(Path, found))


def _joined(parts: list[Any], name: str) -> Any:
    parts = [part for part in parts if part is not None]
    with _loading(name):
        return datasets.concatenate_datasets(parts) if parts[1:] else next(iter(parts), None)


@contextmanager
def _loading(name: str, text_file: Path | None = None) -> Iterator[None]:
    try:
        yield
    except CannotCheck:
        raise
    except Exception as error:
        if found := re.match(r"(?:Unknown|Bad) split\W+(\w+)\W.*(\[.*\])", str(error)):
            message = f"{name} has no split {found[1]!r}, only {found[2]}."
            raise WouldStop("missing split", message) from None
        hint = _type_change(text_file) if text_file else ""
        raise CannotCheck(
            f"Cannot load the data {name}.{hint} {trl_loading.one_line(error)}"
        ) from None


def _type_change(path: Path) -> str:
    """The usual reason why Arrow refuses a file of valid records."""
    types: dict[str, type] = {}
    for line, record in data_files.records(path):
        for key, value in record.items():
            if value is not None and types.setdefault(key, type(value)) is not type(value):
                return f" On line {line}, {key!r:.40} changes its type."
    return ""
