"""`report`: any command's result as a page."""

from isocost.errors import InputError
from isocost.reports.report import Report, make_report
from isocost.results import Result


def report(result: Result) -> Report:
    """The page for a result. It draws in a notebook, and `.save("page.html")` writes it.

    Each of its `.charts` saves as SVG, PNG or PDF, and each of its `.tables` as CSV.
    """
    if not isinstance(result, Result):
        raise InputError(
            f"report was given a {type(result).__name__}. Give it what a command returned, "
            'as in report(plan(budget="200k")).'
        )
    return make_report(result)
