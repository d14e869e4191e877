import pytest
from hypothesis import given
from hypothesis import strategies as st

from isocost.arguments import parse_hours, parse_quantity
from isocost.errors import InputError
from isocost.units import format_count, format_dollars, format_hours, format_seconds


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1.3B", 1.3e9),
        ("1.3 billion", 1.3e9),
        ("$200k", 2e5),
        ("400m", 4e8),
        ("1,300,000", 1.3e6),
        ("2,50", 2.5),
        ("0,125", 0.125),
        ("5.76E23", 5.76e23),
    ],
)
def test_quantities(text, number):
    assert parse_quantity(text, "x") == number


@pytest.mark.parametrize("text", ["", "-5k", "0", "nan", "inf", "1e999", "3w", "1.2.3", "1,300B"])
def test_bad_quantities_name_the_setting(text):
    with pytest.raises(InputError, match="--budget"):
        parse_quantity(text, "--budget")


def test_durations_need_a_unit():
    assert [parse_hours(text, "x") for text in ("3w", "10 days", "90min")] == [504, 240, 1.5]
    assert [parse_hours(text, "x") for text in ("Two weeks", " a  day", "an hour")] == [336, 24, 1]
    with pytest.raises(InputError, match="unit"):
        parse_hours("21", "--deadline")


def test_printing():
    assert [format_count(n) for n in (999_800, 72.25e9, 5.76e23)] == ["1M", "72.2B", "5.76e23"]
    assert [format_dollars(n) for n in (7.7e-5, 95.571, 1200, 2e5)] == [
        "$0.000077",
        "$95.57",
        "$1,200",
        "$200k",
    ]
    assert [format_hours(n) for n in (0.01, 1.508, 504)] == ["36 s", "1.51 h", "21 days"]


@given(st.floats(1e-3, 1e30))
def test_a_printed_count_reads_back(number):
    assert parse_quantity(format_count(number), "x") == pytest.approx(number, rel=0.006)


@given(st.text("0123456789.,eE+-$_ kKmBx", max_size=12) | st.text(max_size=6))
def test_any_text_gives_a_positive_number_or_a_message(text):
    try:
        assert parse_quantity(text, "x") > 0
    except InputError as error:
        assert str(error).startswith("x is")


def test_a_step_is_told_in_the_unit_that_suits_it():
    told = [format_seconds(it) for it in (4.283, 0.9996, 0.31, 0.00042, 1234)]
    assert told == ["4.28 s", "1 s", "310 ms", "0.42 ms", "1,230 s"]
