"""A report's tables, as CSV."""

from dataclasses import dataclass

from isocost.files import FilePath, write_output
from isocost.results import Facts, Table
from isocost.runs.writing import csv_rows


@dataclass(frozen=True)
class Sheet(Table):
    @classmethod
    def of(cls, section: Table | Facts) -> "Sheet":
        columns = section.columns if isinstance(section, Table) else ("item", "value")
        return cls(section.title, columns, section.rows)

    def to_csv(self) -> str:
        return csv_rows(self.columns, self.rows)

    def save(self, path: FilePath) -> None:
        write_output(path, self.to_csv())
