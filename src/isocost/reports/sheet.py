"""A report's tables, as CSV."""

from dataclasses import dataclass

from isocost.files import FilePath, write_output
from isocost.results import Facts, Table


@dataclass(frozen=True)
class Sheet(Table):
    @classmethod
    def of(cls, section: Table | Facts) -> "Sheet":
        columns = section.columns if isinstance(section, Table) else ("item", "value")
        return cls(section.title, columns, section.rows)

    def to_csv(self) -> str:
        import pandas as pd

        from isocost.runs.tables import csv_text

        return csv_text(pd.DataFrame(list(self.rows), columns=list(self.columns)))

    def save(self, path: FilePath) -> None:
        write_output(path, self.to_csv())
