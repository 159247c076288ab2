"""Writes the Parquet files beside it, and in values.json what pyarrow reads from them."""

import datetime
import json
import shutil
from decimal import Decimal
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

HERE = Path(__file__).parent
ROWS = 40


def column(values: list[Any], kind: pa.DataType) -> pa.Array:
    return pa.array([values[i * i % 11 % len(values) if i >= len(values) else i] for i in range(ROWS)], kind)


def all_types() -> pa.Table:
    columns = {}
    for bits in (8, 16, 32, 64):
        columns[f"int{bits}"] = column([-(2 ** (bits - 1)), 2 ** (bits - 1) - 1, None, -1], getattr(pa, f"int{bits}")())
        columns[f"uint{bits}"] = column([2**bits - 1, 0, None, 7], getattr(pa, f"uint{bits}")())
    decimals = [Decimal("-12.34"), None, Decimal("0.05"), Decimal("1234.50")]
    columns |= {
        "bool": column([True, False, None], pa.bool_()),
        "float16": column([1.5, None, -0.1], pa.float32()).cast(pa.float16()),
        "float32": column([0.1, -3e38, None], pa.float32()),
        "float64": column([0.1, None, 5e-324, 1e300], pa.float64()),
        "decimal": column(decimals, pa.decimal128(9, 2)),
        "wide_decimal": column(decimals, pa.decimal128(30, 4)),
        "string": column(["tea", "teapot", None, "NA", "", "żółw"], pa.string()),
        "dictionary": column(["b", None, "a"], pa.string()).dictionary_encode(),
        "date": column([datetime.date(2024, 2, 29), None, datetime.date(1969, 12, 31)], pa.date32()),
        "list": column([[1, 2, 3], None, [], [4, None, 5], list(range(1, 12))], pa.list_(pa.int32())),
        "large_list": column([["a", "b"], [], None, [None, "c"]], pa.large_list(pa.string())),
        "fixed_list": column([[0.5, 1.5], [None, 2.0]], pa.list_(pa.float32(), 2)),
        "timestamp": column([datetime.datetime(2024, 1, 1)], pa.timestamp("us")),
        "struct": column([{"a": 1, "b": "x"}], pa.struct([("a", pa.int8()), ("b", pa.string())])),
        "nested": column([[[1], [2]]], pa.list_(pa.list_(pa.int8()))),
    }
    return pa.table(columns).append_column(pa.field("required", pa.int64(), False), [list(range(ROWS))])


def plain(value: object) -> list[str | None]:
    """Gives a cell as a list of text, which keeps all the digits of an integer."""
    values = value if isinstance(value, list) else [] if value is None else [value]
    return [None if v is None else str(int(v) if isinstance(v, bool) else v) for v in values]


def read(name: str) -> dict[str, list[list[str | None]]]:
    columns = pq.read_table(HERE / name).to_pydict()
    left_out = ("timestamp", "struct", "nested", "__index_level_0__")
    return {key: [plain(cell) for cell in cells] for key, cells in columns.items() if key not in left_out}


def main() -> None:
    table = all_types()
    small = {"write_statistics": False, "store_schema": False}
    paged = {"data_page_size": 1, "write_batch_size": 16}
    deltas = dict.fromkeys(["int32", "int64", "uint32", "uint64", "required"], "DELTA_BINARY_PACKED")
    splits = dict.fromkeys(["float16", "float32", "float64", "int16"], "BYTE_STREAM_SPLIT")
    strings = {"string": "DELTA_BYTE_ARRAY", "large_list.list.element": "DELTA_LENGTH_BYTE_ARRAY"}
    variants: dict[str, dict[str, Any]] = {
        "none": {"compression": "none", "use_dictionary": False, "store_decimal_as_integer": True, **small, **paged},
        "snappy": {"compression": "snappy", "row_group_size": 25},
        "gzip": {"compression": "gzip", "data_page_version": "2.0", **small},
        "zstd": {"compression": "zstd", "data_page_version": "2.0", "write_page_checksum": True, **small, **paged},
        "brotli": {"compression": "brotli", "version": "1.0", **small},
        "lz4": {"compression": "lz4", **small},
        "delta": {"compression": "none", "use_dictionary": False, "column_encoding": deltas | splits | strings} | small,
    }
    for name, options in variants.items():
        pq.write_table(table, HERE / f"{name}.parquet", **options)
        assert read(f"{name}.parquet") == read("none.parquet"), name

    frame = pd.DataFrame({"size": pd.Categorical(["s", None, "l", "s"]), "x": [1.5, None, 3, 4]}, index=[7, 3, 9, 1])
    frame.to_parquet(HERE / "pandas.parquet")

    shutil.rmtree(HERE / "hive", ignore_errors=True)
    parts = pa.table({"year": [2023, 2024, 2024, 2024], "city": ["a b", "a b", "c", None], "x": [1, 2, 3, 4]})
    pq.write_to_dataset(parts, HERE / "hive", partition_cols=["year", "city"], basename_template="part-{i}.parquet")
    (HERE / "hive" / "_SUCCESS").touch()

    values = {name: read(name) for name in ("none.parquet", "pandas.parquet", "hive")}
    (HERE / "values.json").write_text(json.dumps(values, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main()
