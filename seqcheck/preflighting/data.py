"""Finds a job's training data, and loads it through `datasets` once every record is sound."""

import glob
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import Any

import datasets

from seqcheck.checking.session import Progress
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.preflighting import data_files
from seqcheck.preflighting.config import TrlConfig
from seqcheck.preflighting.data_files import DEEPEST_RECORD, Broken
from seqcheck.preflighting.record_formats import Form, check_depth
from seqcheck.targets.driver import at_least

MOST_STREAMED = 100_000
_BUILDERS = ("json", "csv", "parquet")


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
    def __init__(self, kind: str | None, text_field: str, scratch: Path, progress: Progress):
        self.kind, self.text_field = kind, text_field
        self.scratch, self.progress = scratch, progress
        self.form: Form | None = None
        self.any_form = False
        """A formatting function reads the records, so no column is required of them."""
        self.streamed = False
        self.text_files: list[tuple[Path, int]] = []

    def given(self, data: Any, split: str = "train") -> Data:
        """`data` is a file, a folder, a pattern, a hub name, or a dataset that is loaded."""
        if isinstance(data, datasets.Dataset | datasets.IterableDataset | dict):
            return self._done([self._checked(data, "the dataset", split)], "the dataset")
        if not isinstance(data, str | Path):
            raise CannotCheck(f"data is a path or a Dataset, not a {type(data).__name__}.")
        return self._done([self._named(str(data), split)], str(data))

    def configured(self, config: TrlConfig) -> Data:
        entries = config.entries
        if mixture := entries.get("datasets"):
            return self._mixture(config, mixture)
        if not (name := entries.get("dataset_name")):
            raise CannotCheck(f"{config.path} has no dataset_name or datasets. Give --data PATH.")
        dataset = self._named(
            str(config.find(name)),
            entries.get("dataset_train_split") or "train",
            name=entries.get("dataset_config"),
            streaming=entries.get("dataset_streaming"),
        )
        return self._done([dataset], name)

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
            return self._done([self._checked(mixed, label, "train")], label)
        parts = []
        for part in mixture:
            path, split, given = part["path"], part.get("split", "train"), part.get("data_files")
            columns = part.get("columns")
            if path in _BUILDERS and given and "://" not in str(given):
                given = _split_of(given, split, path) if isinstance(given, dict) else given
                folder = Path(part.get("data_dir") or "")
                listed = given if isinstance(given, list) else [given]
                paths = [p for name in listed for p in _matching(config.find(str(folder / name)))]
                parts.append(self._files(paths, columns))
            else:
                options = {key: part.get(key) for key in ("name", "data_dir", "data_files")}
                options["streaming"] = config.entries.get("streaming")
                parts.append(self._named(str(config.find(path)), split, columns, **options))
        return self._done(parts, label)

    def _done(self, parts: list[Any], name: str) -> Data:
        if self.form is None:
            raise CannotCheck(f"There are no records in {name}.")
        dataset = _joined(parts, name)
        file = next((path for path, count in self.text_files if count == len(dataset)), None)
        return Data(dataset, self.form, name, self.streamed, file)

    def _named(self, source: str, split: str, columns: Any = None, **options: Any) -> Any:
        path, options = Path(source), {key: value for key, value in options.items() if value}
        if path.is_file() or (glob.has_magic(source) and not path.exists()):
            return self._files(_matching(path), columns)
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            with _loading(source):
                return self._checked(datasets.load_from_disk(source), source, split, columns)
        if path.is_dir() and not options and not (path / "README.md").exists():
            from datasets.data_files import DataFilesDict, get_data_patterns

            with _loading(source):
                root = str(path.resolve())
                splits = DataFilesDict.from_patterns(get_data_patterns(root), root)
            found = [Path(name) for name in splits.get(split, ())]
            known = {".json", ".jsonl", ".csv", ".tsv", ".parquet"}
            if found := [name for name in found if known.intersection(name.suffixes)]:
                return self._files(found, columns)
        looks_local = {".json", ".jsonl", ".csv", ".tsv", ".parquet", ".gz"} & {*path.suffixes}
        if not path.exists() and (looks_local or path.is_absolute() or source.count("/") > 1):
            raise CannotCheck(f"There is no file or folder {source}.")
        if not at_least("datasets", "4.0.0"):  # From then on, no dataset can bring code.
            options["trust_remote_code"] = False
        self.progress(f"loading {source}", 0, 0)
        with _loading(source):
            loaded = datasets.load_dataset(source, split=split, **options)
            return self._checked(loaded, source, split, columns)

    def _files(self, paths: list[Path], columns: Any) -> Any:
        parts = [self._file(path, columns) for path in paths]
        return _joined(parts, " and ".join(map(str, paths[:3])))

    def _file(self, path: Path, columns: Any) -> Any:
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        with _loading(str(path)), path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1" or path.suffix == ".parquet"
        if is_parquet:
            # `datasets` would take brackets in a file's name for a pattern.
            (folder / "data.parquet").symlink_to(path.resolve())
            with _loading(str(path)):
                loaded = datasets.Dataset.from_parquet(
                    str(folder / "data.parquet"), cache_dir=str(folder)
                )
                return self._checked(loaded, str(path), "train", columns)
        # `datasets` reads a clean copy. Of the file itself it would name no line, or the wrong one.
        types: dict[str, type] = {}
        count, changed = 0, ""
        with (folder / "data.jsonl").open("wb") as clean:
            for count, (line, record) in enumerate(data_files.records(path), start=1):
                try:
                    if columns and isinstance(record, dict):
                        record = {key: record[key] for key in columns if key in record}
                    self._check(record)
                    clean.write(_encoded(record))
                except Broken as error:
                    raise CannotCheck(f"Line {line} of {path} is broken. {error}") from None
                for key, value in record.items():
                    if value is not None and types.setdefault(key, type(value)) is not type(value):
                        changed = changed or f" On line {line}, {key!r:.40} changes its type."
                if count % 1000 == 0:
                    self.progress(f"reading {path}", count, 0)
        if not count:
            return None
        self.text_files.append((path, count))
        with _loading(str(path), changed):
            return datasets.Dataset.from_json(str(folder / "data.jsonl"), cache_dir=str(folder))

    def _checked(self, dataset: Any, name: str, split: str, columns: Any = None) -> Any:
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
            except Broken as error:
                raise CannotCheck(f"Record {number} of {name} is broken. {error}") from None
            if number % 1000 == 0:
                self.progress(f"reading {name}", number, len(dataset))
        return dataset

    def _check(self, record: Any) -> None:
        if self.form is None:
            self.form = (
                Form("sft", {}) if self.any_form else Form.of(record, self.kind, self.text_field)
            )
        self.form.check(record)


def _encoded(record: dict[str, Any]) -> bytes:
    try:
        text = json.dumps(record, ensure_ascii=False)
        if text.count("[") + text.count("{") > DEEPEST_RECORD:
            check_depth(record)
        return text.encode() + b"\n"
    except RecursionError:
        raise data_files.too_deep() from None
    except UnicodeEncodeError:
        raise Broken("It is not UTF-8, or has half of a \\u pair. Save it as UTF-8.") from None


def _split_of(splits: dict[str, Any], split: str, name: str) -> Any:
    if split not in splits:
        raise unknown(f"split of {name},", split, splits)
    return splits[split]


def _matching(path: Path) -> list[Path]:
    found = [path] if path.is_file() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not found:
        raise CannotCheck(f"There is no file {path}.")
    return found


def _joined(parts: list[Any], name: str) -> Any:
    parts = [part for part in parts if part is not None]
    with _loading(name):
        return datasets.concatenate_datasets(parts) if parts[1:] else next(iter(parts), None)


@contextmanager
def _loading(name: str, hint: str = "") -> Iterator[None]:
    try:
        yield
    except CannotCheck:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        text = " ".join(str(cause).split())[:300]
        raise CannotCheck(
            f"Cannot load the data {name}.{hint} {type(cause).__name__}: {text}"
        ) from None
