import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel import ConfigurationError, Registrable
from accel.common.config.loading import flatten, load_config
from accel.run.config import Config
from tests.support import make_config

TEXT = "// réglages\n{\n  name: 'café',\n\n  note: |||\n    a [ b\n  |||,\n}\n"
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**40), 2**40) | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text("ab[{'", min_size=1, max_size=3), inner, max_size=3)
    ),
    max_leaves=10,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_config_reads_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "part.libsonnet").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    (tmp_path / "main.jsonnet").write_bytes("import 'part.libsonnet'".encode(encoding))
    for name in ("part.libsonnet", "main.jsonnet"):
        assert load_config(tmp_path / name) == {"name": "café", "note": "a [ b\n"}


@given(JSON_VALUES)
def test_any_json_survives_an_override(value):
    config = load_config({"a": {"b": 1, "c": [0, 1]}}, json.dumps({"a.c.1": value}, ensure_ascii=False))
    assert config == {"a": {"b": 1, "c": [0, value]}}
    assert dict(flatten(config))["a.b"] == 1


def test_environment_variables_are_external_variables(monkeypatch):
    monkeypatch.setenv("RATE", "0.5")
    assert load_config({}, "{lr: std.extVar('RATE')}") == {"lr": "0.5"}
    with pytest.raises(ConfigurationError, match=r"NOT_SET.*Set it in the environment"):
        load_config({}, "{lr: std.extVar('NOT_SET')}")


@pytest.mark.parametrize("overrides", [{"o": {"type": "adam", "lr": 2}}, {"o.lr": 2, "o.type": "adam"}])
def test_changing_a_type_drops_the_old_options(overrides):
    assert load_config({"o": {"type": "sgd", "momentum": 1}}, overrides) == {"o": {"type": "adam", "lr": 2}}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        ("10_000", 10000),
        ("1e-4", 1e-4),
        ("-.5", -0.5),
        ("False", False),
        ("null", None),
        ("007", "007"),
        ("'7'", "7"),
        ("data/[ab]*.csv?x=1", "data/[ab]*.csv?x=1"),
        ("summarize: ", "summarize: "),
        ("{{ bos_token }}", "{{ bos_token }}"),
        ("[1, 'a']", [1, "a"]),
        ("{type: 'adam'}", {"type": "adam"}),
    ],
)
def test_a_key_is_given_its_value(text, value):
    found = load_config({"a": {"c": 1}}, f"a.b={text}")
    assert found == {"a": {"b": value, "c": 1}} and type(found["a"]["b"]) is type(value)


@pytest.mark.parametrize(("text", "cause"), [("a.b=", "has no value"), ("a.b", "KEY=VALUE"), ("a.b=[x]", "in quotes")])
def test_an_override_without_a_clear_value_is_refused(text, cause):
    with pytest.raises(ConfigurationError, match=f"overrides: a.b: .*{cause}"):
        load_config({}, text)


def test_overrides_add_up_in_order():
    config = {"o": {"type": "sgd", "momentum": 1}}
    assert load_config(config, ["n=1", "{m: 2}", {"n": 3}]) == config | {"n": 3, "m": 2}
    assert load_config(config, ["o.lr=2", "o.type=adam"]) == {"o": {"type": "adam", "lr": 2}}
    assert load_config(config, ["o.lr=2", "o=sgd", "o.eps=1", "o.type=adam"]) == {"o": {"type": "adam", "eps": 1}}


def test_a_job_script_passes_every_override_on(tmp_path, cli):
    (path := tmp_path / "a.json").write_text("{}")
    status, script, _ = cli("job-script", "slurm", path, "-o", "distributed.num_nodes=3", "-o", "random_seed=4")
    assert status == 0 and "--nodes=3" in script
    assert "--overrides=distributed.num_nodes=3 --overrides=random_seed=4" in script


def test_override_reaches_into_a_short_form():
    assert load_config({"o": "sgd"}, {"o.lr": 2}) == {"o": {"type": "sgd", "lr": 2}}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[1]", "expected an object"),
        ("{a: 1,\n b: }", "syntax error"),
        ("{a: \u201cx\u201d}", "line 1 has a curly quote"),
        ("{a: import 'absent.libsonnet'}", "absent.libsonnet"),
        ("{a: " + "[" * 5000 + "]" * 5000 + "}", "nested more than 100"),
        ("{a: 1}" + " " * (1 << 21), "longer than the limit"),
        ("local f(x) = 1 + f(x); {a: f(1)}", "stack overflow"),
    ],
    ids=range(8),
)
def test_bad_config_file_is_named(tmp_path, text, message):
    (path := tmp_path / "bad.jsonnet").write_text(text)
    with pytest.raises(ConfigurationError, match=message) as caught:
        load_config(path)
    assert "bad.jsonnet" in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trainer.num_epoch": 1}, r"trainer\.num_epoch: unknown key\. Did you mean 'num_epochs'"),
        ({"trainer.batch_size": 1}, r"'batch_size' belongs under 'data_loader'"),
        ({"lr": 1}, r"'lr' belongs under 'trainer\.optimizer'"),
        ({"distributed.ddp_accelerator": "fairscale-fsdp"}, r"ddp_accelerator\.type: .*Did you mean 'fairscale_fsdp'"),
        ({"trainer.optimizer.lr": "fast"}, r"trainer\.optimizer\.lr: should be a valid number.*\"fast\""),
        ({"trainer.optimizer": "sgd"}, r"trainer\.optimizer\.lr: is required by 'sgd'"),
        ({"trainer.num_epochs": True}, "expected a number"),
        ({"trainer.callbacks": ["null", {"type": "tensorboard", "x": 1}]}, r"trainer\.callbacks\.1\.x: unknown key"),
        ({"trainer.callbacks.0": 1}, r"trainer\.callbacks: should be a valid list"),
        ({"trainer.no_grad": ["("]}, r"no_grad\.0: is not a regular expression"),
        (
            {"trainer.optimizer.parameter_groups": [[["b"], {"decay": 0}]]},
            r"parameter_groups\.0\.1\.decay: unknown key",
        ),
        ({"trainer.moving_average": {}}, "moving_average: is not supported"),
        ({"trainer.optimizer": "multi"}, "'multi' is not supported"),
        ({"vocabulary": {}}, "there is no vocabulary"),
        ({"trainer.patience": 2}, "needs a validation_data_path"),
        ({"trainer.num_gradient_accumulation_steps": 2}, "only one of the two"),
        ({"data_loader": {}}, "data_loader: needs `batch_size`"),
        ({"distributed.dist_timeout": 3}, "another spelling of 'timeout'"),
        ({"random_seed.x": 1}, "has no keys"),
        ({"model": {}}, r"model\.type: is required"),
    ],
)
def test_bad_key_names_its_place_and_the_way_out(tmp_path, overrides, message):
    with pytest.raises(ConfigurationError, match=message):
        Config.load(make_config(tmp_path), overrides).parse()


class Shape(Registrable):
    default_implementation = "dot"


@Shape.register("ring", constructor="ring")
@Shape.register("disc")
class Disc(Shape):
    def __init__(self, radius: float = 1, inner: list[Shape] | None = None):
        self.radius, self.inner = radius, inner

    @classmethod
    def ring(cls, width: int):
        return cls(width / 2)


@Shape.register("dot")
class Dot(Disc):
    def __init__(self, colour: str = "red", **options):
        super().__init__(**options)


def test_registry_builds_nested_sections_and_named_constructors():
    assert Shape.list_available() == ["dot", "disc", "ring"]
    shape = Shape.from_config({"radius": "2", "inner": ["disc", {"type": "ring", "width": 8}, f"{__name__}.Disc"]})
    assert (type(shape), shape.radius, [inner.radius for inner in shape.inner]) == (Dot, 2.0, [1, 4, 1])
    with pytest.raises(ConfigurationError, match="Did you mean 'radius'"):
        Shape.from_config({"radios": 2})
    with pytest.raises(ConfigurationError, match="exist_ok"):
        Shape.register("dot")(Disc)
    with pytest.raises(ConfigurationError, match="can't import"):
        Shape.by_name("no_such_module.Shape")


def test_builtin_names_are_taken_before_they_are_looked_up():
    with pytest.raises(ConfigurationError, match="belongs to accel"):
        accel.Model.register("transformer_lm")(Disc)
