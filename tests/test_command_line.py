import json
import subprocess
import sys

import pytest

from composer import __version__
from composer._cli import main
from composer_core.basics import _catalogue

WIDGET = "class SuperWidget: ..."


def listed(capsys, name):
    return [row for row in json.loads(capsys.readouterr().out) if row["name"] == name]


def test_python_m_composer_is_the_command():
    result = subprocess.run([sys.executable, "-m", "composer", "--version"], capture_output=True, text=True, check=True)
    assert result.stdout == f"composer {__version__}\n"


def test_plugins_lists_name_kind_distribution_and_version(install_plugin, capsys):
    install_plugin("acme-widget", WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    expected = {"name": "SuperWidget", "kind": "algorithms", "distribution": "acme-widget", "version": "1.2"}
    assert main(["plugins"]) == 0
    assert list(expected.values()) in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert main(["plugins", "--json"]) == 0
    assert listed(capsys, "SuperWidget") == [expected]


def test_check_passes_with_every_first_party_plugin_and_several_providers_of_a_hook(install_plugin, capsys):
    for distribution in ("acme-one", "acme-two"):
        install_plugin(distribution, "print('hello')\ndef hook(): ...", hooks={"acme_hook": "hook"})
    status = main(["plugins", "--check", "--json"])
    assert [row for row in json.loads(capsys.readouterr().out) if row["status"] != "ok"] == []
    assert status == 0


def test_only_check_notices_a_broken_plugin(install_plugin, capsys):
    install_plugin("acme-broken", "import missing_dependency", algorithms={"Broken": "Broken"})
    assert main(["plugins"]) == 0
    capsys.readouterr()
    assert main(["plugins", "--check", "--json"]) == 1
    assert "missing_dependency" in listed(capsys, "Broken")[0]["status"]


def test_check_reports_a_clash(install_plugin, capsys):
    for distribution in ("acme-one", "acme-two"):
        install_plugin(distribution, WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    assert main(["plugins", "--check", "--json"]) == 1
    assert "acme-one 1.2 (acme_one:SuperWidget) and acme-two" in listed(capsys, "SuperWidget")[0]["status"]


def test_plugins_warns_when_mosaicml_is_installed_too(install_plugin, capsys):
    main(["plugins"])
    assert capsys.readouterr().err == ""
    install_plugin("mosaicml", "")
    main(["plugins"])
    assert "pip uninstall mosaicml" in capsys.readouterr().err


def test_a_plugins_command_gets_its_arguments_and_sets_the_status(install_plugin, capsys):
    source = 'def main(argv):\n    """Greet someone.\n\n    At length."""\n    print(argv)\n    return 3'
    install_plugin("acme-greet", source, commands={"greet": "main"})
    assert main(["greet", "-n", "--help"]) == 3
    assert capsys.readouterr().out == "['-n', '--help']\n"
    assert main(["--help"]) == 0
    assert ["greet", "Greet", "someone."] in [line.split() for line in capsys.readouterr().out.splitlines()]


def test_a_broken_command_is_one_line_and_leaves_help_working(install_plugin, capsys):
    install_plugin("acme-greet", "1 / 0", commands={"greet": "main"})
    assert main(["greet"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "acme-greet 1.2 cannot be loaded: ZeroDivisionError" in line
    assert main(["--help"]) == 0


def test_a_misspelt_command_gets_the_nearest(capsys):
    assert main(["plugin"]) == 1
    assert "Did you mean 'plugins'?" in capsys.readouterr().err


def test_a_command_that_is_not_installed_names_its_package(monkeypatch, capsys):
    monkeypatch.setattr(_catalogue, "first_party", lambda: {"commands": {"warp": "composer-warp"}})
    assert main(["warp"]) == 1
    assert "Install the package composer-warp" in capsys.readouterr().err


@pytest.mark.parametrize("error", ["ValueError", "TypeError", "FileNotFoundError", "RuntimeError", "Refusal"])
def test_a_refusal_is_one_message_unless_a_traceback_is_asked_for(install_plugin, monkeypatch, capsys, error):
    source = f"class Refusal(Exception): ...\ndef main(argv): raise {error}('Give a name.')"
    install_plugin("composer-greet", source, commands={"greet": "main"})
    assert main(["greet"]) == 1
    assert capsys.readouterr().err == "composer: error: Give a name.\n"
    monkeypatch.setenv("COMPOSER_TRACEBACK", "1")
    with pytest.raises(Exception, match="Give a name"):
        main(["greet"])


def test_an_error_from_other_code_says_where_it_arose(install_plugin, capsys):
    install_plugin("acme-greet", "def main(argv):\n    int('x')", commands={"greet": "main"})
    assert main(["greet"]) == 1
    assert "acme_greet.py:2" in capsys.readouterr().err


def test_a_crash_keeps_its_traceback(install_plugin):
    install_plugin("acme-greet", "def main(argv): {}['missing']", commands={"greet": "main"})
    with pytest.raises(KeyError):
        main(["greet"])
