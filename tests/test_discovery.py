import shutil
import sys

import pytest

from composer_core import discovery
from composer_core.basics import _catalogue
from composer_core.discovery import PluginError

WIDGET = "class SuperWidget: ..."


def test_listing_reads_metadata_and_imports_nothing(install_plugin):
    install_plugin("acme-widget", WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    (entry,) = [entry for entry in discovery.entries("algorithms") if entry.name == "SuperWidget"]
    assert (entry.kind, entry.distribution, entry.version) == ("algorithms", "acme-widget", "1.2")
    assert "acme_widget" not in sys.modules


def test_entries_are_sorted_whatever_the_order_of_installation(install_plugin):
    for distribution in ("acme-z", "acme-a", "acme-m"):
        install_plugin(distribution, "def hook(): ...", hooks={"acme_hook": "hook"})
    providers = [entry.distribution for entry in discovery.entries("hooks") if entry.name == "acme_hook"]
    assert providers == ["acme-a", "acme-m", "acme-z"]


def test_loading_one_name_imports_only_its_plugin(install_plugin):
    install_plugin("acme-widget", WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    install_plugin("acme-other", "class Other: ...", algorithms={"Other": "Other"})
    assert discovery.load("algorithms", "SuperWidget") is sys.modules["acme_widget"].SuperWidget
    assert "acme_other" not in sys.modules


def test_find_ignores_case_and_underscores_and_load_does_not(install_plugin):
    install_plugin("acme-widget", WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    assert discovery.find("algorithms", "super_widget").__name__ == "SuperWidget"
    with pytest.raises(PluginError, match="Did you mean 'SuperWidget'"):
        discovery.load("algorithms", "super_widget")


def test_find_prefers_the_exact_spelling_and_refuses_to_guess(install_plugin):
    install_plugin(
        "acme-net", "class AcmeNet: ...\ndef acme_net(): ...", models={n: n for n in ("AcmeNet", "acme_net")}
    )
    assert discovery.find("models", "acme_net").__name__ == "acme_net"
    with pytest.raises(PluginError, match="Spell the name exactly"):
        discovery.find("models", "ACMENET")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import missing_dependency", "missing_dependency"),
        ("def (", "SyntaxError"),
        ("raise SystemExit('no licence')", "no licence"),
        ("", "has no attribute 'Broken'"),
    ],
)
def test_a_broken_plugin_names_itself_and_the_cause_and_harms_no_other(install_plugin, source, cause):
    install_plugin("acme-broken", source, algorithms={"Broken": "Broken"})
    install_plugin("acme-widget", WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    with pytest.raises(PluginError, match=f"acme-broken 1.2.*{cause}"):
        discovery.load("algorithms", "Broken")
    assert discovery.load("algorithms", "SuperWidget").__name__ == "SuperWidget"


def test_a_plugin_for_another_core_is_refused_before_it_is_imported(install_plugin):
    install_plugin("acme-widget", WIDGET, requires="Composer_Core>=99", algorithms={"SuperWidget": "SuperWidget"})
    with pytest.raises(PluginError, match="acme-widget.*needs composer-core>=99"):
        discovery.load("algorithms", "SuperWidget")
    assert "acme_widget" not in sys.modules


def test_a_requirement_of_an_extra_does_not_make_a_plugin_incompatible(install_plugin):
    requires = 'composer-core>=99; extra == "next"'
    install_plugin("acme-widget", WIDGET, requires=requires, algorithms={"SuperWidget": "SuperWidget"})
    assert discovery.load("algorithms", "SuperWidget").__name__ == "SuperWidget"


def test_a_name_claimed_twice_is_an_error_naming_both(install_plugin):
    for distribution in ("acme-one", "acme-two"):
        install_plugin(distribution, WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    with pytest.raises(PluginError, match="acme-one.*acme-two"):
        discovery.load("algorithms", "SuperWidget")


def test_one_distribution_twice_on_the_path_is_no_clash(install_plugin, tmp_path, monkeypatch):
    info = install_plugin("acme-widget", WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    monkeypatch.syspath_prepend(shutil.copytree(info.parent, tmp_path / "copy"))
    discovery.refresh()
    assert discovery.load("algorithms", "SuperWidget").__name__ == "SuperWidget"
    shutil.rmtree(tmp_path / "copy")


def test_damaged_metadata_does_not_hide_other_plugins(install_plugin):
    damaged = install_plugin("acme-damaged", "", algorithms={"Damaged": "Damaged"})
    (damaged / "entry_points.txt").write_text("[composer.algorithms]\nno equals sign\n")
    (install_plugin("acme-nameless", "", algorithms={"Nameless": "Nameless"}) / "METADATA").unlink()
    install_plugin("acme-widget", WIDGET, algorithms={"SuperWidget": "SuperWidget"})
    assert discovery.load("algorithms", "SuperWidget").__name__ == "SuperWidget"


def test_a_first_party_name_that_is_not_installed_names_its_package(monkeypatch):
    monkeypatch.setattr(_catalogue, "first_party", lambda: {"algorithms": {"WarpDrive": "composer-alg-warp-drive"}})
    with pytest.raises(PluginError, match="Install the package composer-alg-warp-drive"):
        discovery.find("algorithms", "warp_drive")


def test_registered_name_is_the_entry_points_and_imports_no_other_plugin(install_plugin):
    install_plugin("acme-widget", f"{WIDGET}\nclass Child(SuperWidget): ...", algorithms={"Public": "SuperWidget"})
    install_plugin("acme-other", "class Other: ...", algorithms={"Other": "Other"})
    widget = discovery.load("algorithms", "Public")
    assert discovery.registered_name("algorithms", widget) == "Public"
    assert discovery.registered_name("algorithms", sys.modules["acme_widget"].Child) is None
    assert "acme_other" not in sys.modules


def test_an_unknown_kind_is_refused():
    with pytest.raises(ValueError, match="algorithms, callbacks"):
        discovery.entries("algorithm")
