import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from engine.core.concurrency import backoff
from engine.core.errors import InputError
from engine.core.files import read_records, read_yaml
from engine.core.literals import dump, read_literal


@pytest.mark.parametrize(
    "data",
    [
        b'[{"a": 1}, {"a": 2}]',
        b'\xef\xbb\xbf[\r\n {"a": 1},\r\n\r\n {"a": 2}\r\n]\r\n',
        b'{"a": 1}\n\n  \n{"a": 2}',
        b'{\n "a": 1\n}\n\xef\xbb\xbf{\n "a": 2\n}\n',
    ],
)
def test_json_and_json_lines_give_the_same_records(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    assert list(read_records(tmp_path / "f")) == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b'{"a": 1}\n{"a": }', "line 2, column 7: not valid JSON"),
        (b'[{"a": 1},', "the array is not closed"),
        (b'{"a": 1, "a": 2}', "appears twice"),
        (b'{"a": "\xe9"}', "byte 7 is not UTF-8"),
        (b'{"a":' * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_file_is_named_with_the_place_and_cause(tmp_path, data, cause):
    (tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(InputError, match=rf"bad\.json: .*{cause}"):
        list(read_records(tmp_path / "bad.json"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("a: 1\na: 2", "line 2.*set twice"), ("a: &x [1]\nb: *x", "aliases"), ("- 1", "name: value"), ("a: [", "line 1")],
)
def test_ambiguous_yaml_is_refused(tmp_path, text, cause):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_yaml(tmp_path / "s.yaml")


def test_yaml_keeps_as_text_what_only_looks_like_another_type(tmp_path):
    (tmp_path / "s.yaml").write_text("a: [NO, on, 12:30, 01234, 2025-03-12, 1.2.3, .]\nb: [false, -12, 5.0e-5, ~]\nc:")
    texts = ["NO", "on", "12:30", "01234", "2025-03-12", "1.2.3", "."]
    assert read_yaml(tmp_path / "s.yaml") == {"a": texts, "b": [False, -12, 5e-5, None], "c": None}


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(st.text(), json_values, max_size=3))
def test_json_and_python_spellings_read_back(value):
    assert read_literal(dump(value)) == value


@given(value=st.dictionaries(st.text(), json_values, max_size=3))
def test_the_yaml_that_is_written_reads_back(tmp_path_factory, value):
    file = tmp_path_factory.mktemp("yaml") / "s.yaml"
    file.write_text(yaml.safe_dump(value))
    assert read_yaml(file) == value


@pytest.mark.parametrize(
    "text", ["[" * 65 + "]" * 65, '{"a": NaN}', "{1, 2}", "{'a': 2**3}", '{"a": 1} x', '{"a": 1e999}']
)
def test_what_is_not_plain_json_data_is_refused(text):
    with pytest.raises(ValueError):
        read_literal(text)


def test_backoff_follows_the_server_or_else_doubles():
    assert backoff(0, {"retry-after": "7"}) == 7
    assert backoff(0, {"retry-after-ms": "250", "retry-after": "7"}) == 0.25
    assert backoff(3, {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}) == 0
    assert 3 <= backoff(3, {"retry-after": "soon"}) <= 4
