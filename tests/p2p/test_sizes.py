import pytest

from p2p.core.sizes import format_size, parse_size


@pytest.mark.parametrize(
    ("size", "num_bytes"),
    [
        (4096, 4096),
        (4e9, 4 * 10**9),
        ("1_024 B", 1024),
        ("4GiB", 4 << 30),
        (" 500 MB ", 500 * 10**6),
        ("1.5gi", 3 << 29),
        ("2k", 2000),
    ],
)
def test_sizes_as_people_write_them(size, num_bytes):
    assert parse_size(size) == num_bytes


@pytest.mark.parametrize("size", ["", "GiB", "4 gigs", "1,5GB", "-1", 0, "1.5", True, None])
def test_a_bad_size_is_named(size):
    with pytest.raises(ValueError, match=repr(size)):
        parse_size(size)


def test_sizes_for_people_to_read():
    sizes = [0, 1023, 1024, (1 << 20) - 1, 3 << 29]
    assert [format_size(size) for size in sizes] == ["0 B", "1023 B", "1 KiB", "1 MiB", "1.5 GiB"]
