"""One rule decides what is withheld from the file, the reports and the command."""

from collections import namedtuple

import numpy as np
import pytest

from fuzzy_gym import FuzzyGymError
from fuzzy_gym.compression.repeat_command import command
from fuzzy_gym.simulation.conditions import read_conditions
from fuzzy_gym.simulation.environment.arguments import decode, describe_all, encode, is_withheld
from fuzzy_gym.simulation.environment.recipe import EnvRecipe

SECRET_NAMES = """password PASSWORD dbPassword passwd pwd db_pwd pw pin PIN pin2 door_pin simPIN
pin_code pincode passcode pass db_pass key api_key APIKey X-Api-Key api_keys license_key token
hf_token secret client_secret credentials auth Authorization otp access_code rig.key""".split()  # noqa: SIM905
ORDINARY_NAMES = """spin pinion_ratio mass pin_radius pin.mass n_pins damping ping bypass compass
low_pass lowpass_window pass_band passes keyframe obs_key turnkey max_tokens control_authority
secretion_rate pwm seed""".split()  # noqa: SIM905


def everywhere(kwargs):
    commands = (command(teacher, {"env_kwargs": kwargs}) for teacher in ("agent.zip", abs))
    return str([encode(kwargs), describe_all(kwargs), *commands])


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_a_secret_is_withheld_whatever_its_type(name):
    for value in (4711, 4711.0, "4711", np.int64(4711), np.array([4711]), [4711], {4711: 1}):
        for kwargs in ({name: value}, {"rig": [{name: value}]}, {"rig": [(name, value)]}):
            assert "4711" not in everywhere(kwargs)
            assert is_withheld(decode(encode(kwargs)))


@pytest.mark.parametrize("name", ORDINARY_NAMES)
def test_a_physical_argument_is_kept(name):
    assert decode(encode({name: 4711})) == {name: 4711}
    assert everywhere({name: 4711}).count("4711") == 4


@pytest.mark.parametrize(
    "text",
    ["tcp://me:4711@rig", "https://rig/?a=1&token=4711", "Server=rig;Pwd=4711", '{"pin": 4711}'],
)
def test_text_that_holds_a_secret_is_withheld(text):
    assert "4711" not in everywhere({"rig": text, "rigs": {text: 1}})


def test_what_cannot_be_a_secret_is_kept():
    kwargs = {"password": None, "use_auth": False, "token": "", "site": "https://rig/?mode=2"}
    assert decode(encode(kwargs)) == kwargs


def test_an_object_is_withheld_by_its_name_and_never_opened():
    login = namedtuple("Login", "user password")(1, 4711)
    assert is_withheld(decode(encode({"auth": login})))
    assert describe_all({"rig": login}) == "rig=<Login>"
    assert "4711" not in command("agent.zip", {"env_kwargs": {"rig": login}})


def test_a_condition_shows_no_secret():
    [condition] = read_conditions({"rig": {"env_kwargs": {"pin": 4711, "spin": 2}}})
    assert str(condition) == "pin = <text>, spin = 2"


def test_a_wrappers_secret_is_asked_for():
    saved = EnvRecipe("Pendulum-v1", wrappers=(("rig.Link", {"pin": 4711}),)).to_tree()
    with pytest.raises(FuzzyGymError, match="pass it as `env`"):
        EnvRecipe.from_tree(saved).make()
