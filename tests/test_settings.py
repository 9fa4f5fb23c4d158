import pytest

from pytest_tokcheck.config.options import FLAGS
from pytest_tokcheck.config.settings import load_options
from pytest_tokcheck.core.errors import UsageError
from pytest_tokcheck.engine.runner import Runner


def test_a_flag_wins_and_paths_start_at_the_settings(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        '[tool.tokcheck]\nmodel = "out"\nseed = 3\nprofile = "quick"\nstrict = true'
    )
    (tmp_path / "out").mkdir()
    options = load_options({"seed": "0"}, tmp_path / "out")
    assert (options.seed, options.profile, options.strict, options.home) == (0, "quick", True, tmp_path)
    assert options.model[0].path == tmp_path / "out"


@pytest.mark.parametrize(
    ("label", "name"),
    [(".", "model"), ("./", "model"), ("org/m@v2", "org--m"), ("./a/b/", "b"), ("t.jinja", "t"), ("./x", "mine")],
)
def test_names(tmp_path, label, name):
    (tmp_path / "tokcheck.toml").write_text('names = { "./x" = "mine" }')
    assert load_options({"model": [label]}, tmp_path).model[0].name == name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "tokcheck.toml").write_text('model = "."\r\ntexts = ["Größe"]\r\n', encoding=encoding)
    assert load_options({}, tmp_path).texts == ("Größe",)


def test_a_pyproject_in_utf_16(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[tool.tokcheck]\nmodel = "."', encoding="utf-16")
    assert load_options({}, tmp_path).model[0].name == "model"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('models = ["."]', 'no setting "models". Did you mean "model"?'),
        ("model = 3", '"model" must be a string'),
        ('model = "."\nstrict = "yes"', "true or false"),
        ('model = "."\ndevice = "gpu"', "cuda:N"),
        ('model = "."\nreport = "out.txt"', "ends in .json or .md"),
        ('model = "."\naccept = ["stop.turn-end"]', "gives each key or check id a reason"),
        ('model = "."\naccept = { "stop.turn-end" = " " }', "gives each key or check id a reason"),
        ('model = "."\naccept = { "stop.turnend" = "x" }', 'Did you mean "stop.turn-end"?'),
        ('model = "."\nnames = { "." = "../up" }', "plain folder names"),
        ('model = "."\nchats = [{ role = "user" }]', "each a list of messages"),
        ('model = "."\nchats = [[{ role = "user", content = 5 }]]', "each a list of messages"),
        ('model = "."\ntemplate-arguments = { messages = 1 }', "without messages"),
        pytest.param("texts = " + "[" * 2000, "cannot be read as TOML", id="nested"),
        pytest.param(f'model = "./{"x" * 300}"', "does not exist", id="long name"),
        ("model = ", "tokcheck.toml cannot be read as TOML"),
    ],
)
def test_bad_settings(tmp_path, settings, message):
    (tmp_path / "tokcheck.toml").write_text(settings)
    with pytest.raises(UsageError) as error:
        Runner(load_options({}, tmp_path)).validate()
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "defines none of render_chat, encode_chat"),
        ("def truncate(chunks): ...", r"truncate must take \(chunks, stops\)"),
        ("\nimport absent_module", r"absent_module.*code.py, line 2"),
    ],
)
def test_bad_user_code(tmp_path, source, message):
    (tmp_path / "code.py").write_text(source)
    with pytest.raises(UsageError, match=message):
        Runner(load_options({"model": ["."], "code": "code.py"}, tmp_path)).validate()


def test_every_setting_that_holds_one_value_is_a_flag(tmp_path):
    flags = {"max-length": "512", "endpoint-timeout": "2.5", "endpoint-model": "m", "seed": "0105"}
    options = load_options({"model": ["."], **flags}, tmp_path)
    assert (options.max_length, options.endpoint_timeout, options.endpoint_model, options.seed) == (512, 2.5, "m", 105)
    assert flags.keys() <= FLAGS.keys()
    with pytest.raises(UsageError, match="--tokcheck-max-length must be a whole number of tokens, not '0'"):
        load_options({"model": ["."], "max-length": "0"}, tmp_path)


@pytest.mark.parametrize("typed", ["./m/", "m", "../{home}/m", "{path}/m", "link"])
def test_names_are_compared_as_paths(tmp_path, typed):
    (tmp_path / "m").mkdir()
    (tmp_path / "link").symlink_to("m")
    (tmp_path / "tokcheck.toml").write_text('names = { "./m" = "prod" }')
    assert load_options({"model": [typed.format(home=tmp_path.name, path=tmp_path)]}, tmp_path).model[0].name == "prod"
