"""Each way of installing gives an environment that trains, away from the checkout.

The environments see this one's third-party packages through links, and none of its Composer packages.
"""

import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
ONLY_THE_CORE = {"composer-core", "composer-device-cpu", "composer-logger-console"}
# Pip builds each folder in processes of its own, so installs from source get a few plugins, of which SWA needs EMA.
A_FEW_PLUGINS = {"composer-device-cpu", "composer-logger-console", "composer-alg-swa", "composer-alg-ema"}
KINDS = {
    "algorithm": "Warp",
    "callback": "Watch",
    "dataset": "points",
    "device": "DeviceNPU",
    "hook": "Arrays",
    "logger": "Lines",
    "model": "Net",
    "optimizer": "Signum",
}

TRAIN = """
import sys, torch, composer

class Line(composer.ComposerModel):
    def __init__(self):
        super().__init__()
        self.slope = torch.nn.Parameter(torch.zeros(()))
    def forward(self, batch):
        return self.slope * batch[0]
    def loss(self, outputs, batch):
        return (outputs - batch[1]).square().mean()

model = Line()
composer.Trainer(model=model, train_dataloader=[(torch.ones(2), torch.full((2,), 3.0))], max_duration="40ba").fit()
assert composer.__file__.startswith(sys.prefix), composer.__file__
print(round(model.slope.item(), 2))
"""


class Environment:
    def __init__(self, folder, third_party):
        venv.create(folder, symlinks=True)
        self.folder = folder
        packages = sysconfig.get_path("purelib", vars={"base": str(folder)})
        Path(packages, "third_party.pth").write_text(str(third_party))

    def attempt(self, program, *arguments):
        variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "PIP_FIND_LINKS")}
        command = [self.folder / "bin" / program, *arguments]
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True)

    def run(self, program, *arguments):
        result = self.attempt(program, *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout.strip()

    def install(self, *arguments):
        self.run(
            "python",
            "-m",
            "pip",
            "install",
            "--no-index",
            "--no-build-isolation",
            "--no-cache-dir",
            "--no-compile",
            *arguments,
        )

    def distributions(self):
        return {path.name.split("-")[0].replace("_", "-") for path in self.folder.glob("lib/*/*/*.dist-info")}


@pytest.fixture(scope="module")
def third_party(tmp_path_factory):
    links = tmp_path_factory.mktemp("third-party")
    for folder in filter(Path.is_dir, map(Path, site.getsitepackages())):
        for item in folder.iterdir():
            if "composer" not in item.name and not (links / item.name).exists():
                (links / item.name).symlink_to(item)
    return links


@pytest.fixture
def environment(tmp_path, third_party):
    return Environment(tmp_path / "venv", third_party)


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    for folder in (
        "composer",
        "composer_core",
        "composer_core-stubs",
        "tools",
        *(f"plugins/{name}" for name in A_FEW_PLUGINS),
    ):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__", "tests"))
    for file in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / file, copy)
    return copy


def test_a_plain_install_is_only_the_core_and_each_kind_of_new_plugin_passes_its_tests_on_it(environment, checkout):
    environment.install(checkout)
    assert environment.distributions() == ONLY_THE_CORE
    for kind, name in KINDS.items():
        environment.run("composer", "new-plugin", kind, name, "--directory", "mine")
    folders = sorted((environment.folder / "mine").iterdir())
    environment.install(*(f"--editable={folder}[test]" for folder in folders))
    shutil.rmtree(checkout)
    assert set({**KINDS, "hook": "read_foreign_checkpoint"}.values()) <= set(
        environment.run("composer", "plugins").split()
    )
    summary = environment.run("python", "-m", "pytest", "-v", *folders)
    assert all(f"_{kind}.py::" in summary for kind in KINDS) and "skipped" not in summary


def test_installing_all_from_a_git_url_brings_every_plugin_and_outlives_the_clone_that_pip_made(environment, checkout):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--message=test"]):
        subprocess.run([*git, *command], cwd=checkout, capture_output=True, check=True)
    environment.install(f"composer-core[all] @ git+file://localhost{checkout}")
    assert environment.distributions() == {"composer-core", *A_FEW_PLUGINS}
    environment.install("composer-core[testing]")  # as a new plugin asks for it


def test_wheels_add_one_method_to_the_core_and_then_every_plugin_which_trains_a_bundled_recipe(environment, tmp_path):
    subprocess.run([sys.executable, ROOT / "tools/wheels.py", "--output", tmp_path / "dist"], check=True)
    environment.install("--find-links", tmp_path / "dist", "composer-alg-blurpool")
    assert environment.distributions() == {"composer-alg-blurpool", *ONLY_THE_CORE}
    assert "composer-alg-mixup" in environment.attempt("python", "-c", "from composer.algorithms import MixUp").stderr
    assert environment.run("python", "-c", f"from composer.algorithms import BlurPool\n{TRAIN}").endswith("3.0")

    environment.install("--find-links", tmp_path / "dist", "composer-core[all]")
    plugins = {path.parent.name for path in ROOT.glob("plugins/*/pyproject.toml")}
    assert environment.distributions() == {"composer-core", *plugins}
    environment.run("composer", "train", "quickstart", "--set", "trainer.max_duration=2ba", "--output", "out")
    assert json.loads((environment.folder / "out/summary.json").read_text())["samples"] > 0
