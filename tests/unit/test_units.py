import pytest

from streamgrid.units import format_duration, format_rate, parse_duration, parse_rate, parse_size


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_duration, "500ms", 0.5),
        (parse_duration, "1.5 min", 90),
        (parse_duration, 10, 10),
        (parse_size, "512KB", 512_000),
        (parse_size, "4MiB", 4 * 2**20),
        (parse_rate, "100Mbit/s", 12_500_000),
        (parse_rate, "80kbit/s", 10_000),
        (parse_rate, "512KB/s", 512_000),
    ],
)
def test_quantities(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    "text", ["", "fast", "-1KB/s", "1Mb/s", "1,5MB/s", True, float("nan"), None]
)
def test_a_doubtful_rate_is_refused_with_an_example(text):
    with pytest.raises(ValueError, match="such as 512KB/s"):
        parse_rate(text)


def test_formatting():
    assert format_rate(12_500_000) == "12.5 MB/s"
    assert [format_duration(s) for s in (0.52, 59.99, 3700)] == ["0.5 s", "1 min 0 s", "1 h 1 min"]
