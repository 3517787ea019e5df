"""YAML as people type it, and as RL Zoo writes it."""

import math
import time
from collections import OrderedDict

import pytest
import yaml

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.yaml_files import PythonObject, python_value, read_yaml


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "typed.yml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_yaml(path, **options)

    return read


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("0200", 200),
        ("1_000", 1000),
        ("1e5", 100_000),
        ("1E-3", 0.001),
        ("!!float 1e5", 100_000.0),
        ("2.", 2.0),
        ("-.5", -0.5),
        ("\N{MINUS SIGN}3", -3),
        ("0x1F", 31),
        (".inf", math.inf),
        ("-np.inf", -math.inf),
        ("None", None),
        ("", None),
        ("FALSE", False),
        ("yes", True),
        ("'0200'", "0200"),
        ("1:30", "1:30"),
        ("2024-01-02", "2024-01-02"),
        ("lin_0.3  # falls", "lin_0.3"),
        ("!!python/tuple [4, 4]", (4, 4)),
        ("[1,2]", [1, 2]),
    ],
)
def test_a_value_is_what_was_meant(read, typed, meant):
    assert repr(read(f"key: {typed}\n").data["key"]) == repr(meant)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_files(read, encoding):
    assert read("größe:\r\n  a: 1\r\n".encode(encoding)).data == {"größe": {"a": 1}}


def test_merged_blocks_and_keys_that_look_like_booleans(read):
    file = read("off: &base {a: 1, b: 2}\nno:\n  b: 3\n  <<: *base\n")
    assert file.data == {"off": {"a": 1, "b": 2}, "no": {"a": 1, "b": 3}}


def test_get_takes_quoted_values_and_names_the_line(read):
    file = read('a:\n  flag: "false"\n  count: "8"\n  other: maybe\n')
    assert file.get("a", "flag", kind=bool) is False
    assert file.get("a", "count", kind=int) == 8
    assert file.get("b", "count", kind=int, default=3) == 3
    with pytest.raises(FuzzyGymError, match="line 4: other must be true or false, not 'maybe'"):
        file.get("a", "other", kind=bool)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("a: 1\nb: 0,5\n", "line 2: write 0,5 as"),
        ("a: 1\nb: 10 000\n", "line 2: write 10 000 as"),
        ("a: 1\na: 2\n", "line 2: 'a' is given twice"),
        ("a:\n\tb: 1\n", "line 2: replace the tab"),
        ("a:\n  b:\xa01\n  c: 2\n", "line 2: replace the tab or no-break space"),
        ("a:\n\xa0\xa0b: 1\n", "line 2: replace the .*no-break space"),
        ("a: 1\nb: 'open\nc: 2\n", "line 2"),
        ("a: 1\nb: !!python/object/apply:print [1]\n", "line 2: the tag"),
        ("- a\n", "must hold keys and values"),
        ("# nothing\n", "must hold keys and values"),
        ("a: &a [*a]\n", "without end"),
        ("größe: 1".encode("latin-1"), "not UTF-8"),
        ("a: &a {<<: *a}\n", "without end"),
        pytest.param("a: 1\n" * 200_000, "larger than", id="large"),
        pytest.param("a: [" + "0," * 100_000 + "]]", "more than 20,000 values", id="many"),
        pytest.param("a: " + "[" * 100_000, "nested more than", id="deep"),
        pytest.param(
            "a0: &a0 [0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(100)),
            "nested more than",
            id="deep aliases",
        ),
        pytest.param(
            f"a: &a {'x' * 100_000}\nb: [{'*a,' * 10_000}]", "characters", id="long aliases"
        ),
        pytest.param(
            "a0: &a0 [0]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(30)),
            "expands to more than",
            id="aliases",
        ),
    ],
)
def test_what_is_unclear_is_refused(read, typed, cause):
    with pytest.raises(FuzzyGymError, match=cause):
        read(typed)


@pytest.mark.parametrize("written_by_zoo", [False, True])
def test_a_long_run_of_digits_is_read_in_linear_time(read, written_by_zoo):
    text, start = "0" + "8" * 50_000 + "x", time.process_time()
    assert read(f"a: {text}", written_by_zoo=written_by_zoo).data == {"a": text}
    assert time.process_time() - start < 2


def test_what_the_zoo_dumps_comes_back_and_nothing_is_run(read):
    texts = ["None", "inf", "0900", "0200", "false", "1,000", ""]
    plain = {"goal": (4, 4), "texts": texts, "numbers": [1e-5, 1e20, 100.0, -math.inf, None]}
    dumped = yaml.dump(OrderedDict(env_kwargs=plain, wrapper=OrderedDict, code=range(3)))
    found = read(dumped, written_by_zoo=True).data
    assert repr(sorted(found["env_kwargs"].items())) == repr(sorted(plain.items()))
    assert found["wrapper"] == "collections.OrderedDict"
    assert isinstance(found["code"], PythonObject)


def test_python_source_is_read_without_running_it():
    source = "dict(a=np.inf, b={'c': (-float('inf'), False)}, d=print(1))"
    expected = {"a": math.inf, "b": {"c": (-math.inf, False)}, "d": PythonObject("print(1)")}
    assert python_value(source) == expected
    with pytest.raises(FuzzyGymError, match="as Python"):
        python_value("dict(a=")
