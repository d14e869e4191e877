import pytest

from isocost.runs.load import load_runs


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="runs.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_file


@pytest.fixture
def finals():
    """The final (params, tokens, loss) of each run, or other columns."""

    def read(sources, columns=("params", "tokens", "loss"), **options):
        table = load_runs(sources, need=[it for it in columns if it != "run"], **options)
        return [tuple(row) for row in table.finals()[list(columns)].to_numpy(object)]

    return read
