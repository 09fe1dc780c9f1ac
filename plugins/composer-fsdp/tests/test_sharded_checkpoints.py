import hashlib
import pickle
import shutil
import warnings
from pathlib import Path

import pytest
import torch

from composer import Callback
from composer.utils import dist
from composer_core.checkpoint import CheckpointError, DamagedCheckpointError, read_checkpoint
from composer_core.testing import on_ranks
from composer_fsdp import _merge

SHARDED = {"state_dict_type": "sharded"}
FIXTURE = Path(__file__).parent / "sharded-v1"

pytestmark = pytest.mark.filterwarnings("ignore:Resuming at batch")


def close(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def saving(folder, **options):
    return {"save_folder": folder, "save_filename": "{batch}.pt", "save_interval": "2ba", "autoresume": True, **options}


def listing(folder):
    """Return the names in a folder, without the random part of the shards'."""
    paths = [path for path in folder.iterdir() if not path.name.startswith(".run-manifest")]
    return sorted(path.name.split(".")[0] + path.suffix for path in paths)


@pytest.mark.parametrize("fsdp", [{}, SHARDED, {**SHARDED, "data_parallel_replicate_degree": 2}], ids=str)
def test_a_resumed_run_is_identical(problem, tmp_path, fsdp):
    def both():
        problem.fit(fsdp, problem.Net(noisy=True), max_duration="4ba", **saving(tmp_path))
        resumed = problem.trainer(fsdp, problem.Net(noisy=True), **saving(tmp_path))
        assert resumed.state.timestamp.batch == 4
        resumed.fit()
        return problem.whole(resumed), problem.fit(fsdp, problem.Net(noisy=True))

    for resumed, unbroken in on_ranks(both):
        close(resumed, unbroken, 0)


def test_a_run_moves_between_fsdp_one_process_and_ddp_and_keeps_one_checkpoint(problem, tmp_path):
    def leg(fsdp, duration):
        return problem.fit(fsdp, max_duration=duration, **saving(tmp_path, save_num_checkpoints_to_keep=1))

    on_ranks(leg, SHARDED, "1ba")
    leg(None, "2ba")
    assert listing(tmp_path) == ["2.pt", "latest-rank0.pt"]
    on_ranks(leg, SHARDED, "5ba")
    assert listing(tmp_path) == ["5.pt", "5.shards", "latest-rank0.pt"]
    close(on_ranks(leg, None, "6ba")[1], problem.fit())


def test_a_full_and_a_merged_checkpoint_are_plain_files_with_the_same_contents(problem, tmp_path):
    def save(fsdp, name):
        trainer = problem.trainer({**fsdp, "activation_checkpointing": True})
        trainer.fit()
        trainer.save_checkpoint(tmp_path / name)

    on_ranks(lambda: (save({}, "full.pt"), save(SHARDED, "parts.pt")))
    arguments = [str(tmp_path / "parts.pt"), str(tmp_path / "merged.pt")]
    _merge.main(arguments)
    with pytest.raises(FileExistsError):
        _merge.main(arguments)
    shutil.rmtree(next(tmp_path.glob("*.shards")))
    full, merged = (torch.load(tmp_path / name, weights_only=True)["state"] for name in ("full.pt", "merged.pt"))
    close(full["model"], problem.fit()["model"])
    close(merged["model"], full["model"], 0)
    close(merged["optimizers"]["AdamW"]["state"], full["optimizers"]["AdamW"]["state"], 0)
    close(problem.fit(load_path=tmp_path / "merged.pt", max_duration="8ba"), problem.fit(max_duration="8ba"))


def test_saving_under_one_name_again_leaves_only_the_new_shards(problem, tmp_path):
    def save():
        trainer = problem.trainer(SHARDED, **saving(tmp_path, save_filename="only.pt", save_latest_filename=None))
        trainer.fit()
        trainer.save_checkpoint(tmp_path / "only.pt")

    on_ranks(save)
    assert listing(tmp_path) == ["only.pt", "only.shards"]
    close(read_checkpoint(tmp_path / "only.pt")["state"]["model"], problem.fit()["model"])


def test_shards_go_to_a_url_and_are_resumed_and_pruned_there(problem, tmp_path):
    def legs():
        options = saving(tmp_path.as_uri(), save_num_checkpoints_to_keep=1)
        problem.fit(SHARDED, max_duration="2ba", **options)
        trainer = problem.trainer(SHARDED, **options)
        assert trainer.state.timestamp.batch == 2
        trainer.fit()
        return problem.whole(trainer)

    close(on_ranks(legs)[0], problem.fit())
    assert {path.parent.name.partition(".")[0] for path in tmp_path.glob("*/*.distcp")} == {"6"}


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(("file", "damage"), [("__1_0.distcp", flip_a_byte), (".metadata", Path.unlink)])
def test_a_damaged_shard_is_named_and_autoresume_takes_the_checkpoint_before(problem, tmp_path, file, damage):
    def resume():
        with warnings.catch_warnings(record=True) as caught:
            trainer = problem.trainer(SHARDED, **saving(tmp_path))
        began = int(trainer.state.timestamp.batch)
        trainer.fit()
        return began, [str(one.message) for one in caught], problem.whole(trainer)

    unbroken = on_ranks(lambda: problem.fit(SHARDED, **saving(tmp_path)))[0]
    damage(next(tmp_path.glob("6.pt.*.shards")) / file)
    with pytest.raises(DamagedCheckpointError, match=file):
        problem.trainer(load_path=tmp_path / "6.pt")
    began, messages, resumed = on_ranks(resume)[0]
    assert began == 4 and "6.pt is damaged" in messages[0]
    close(resumed, unbroken, 0)


def test_a_rank_that_cannot_write_fails_the_save_on_all_and_leaves_the_earlier_checkpoint(problem, tmp_path):
    import resource

    def fill_the_disk():
        trainer = problem.trainer(SHARDED, max_duration="2ba", **saving(tmp_path, save_num_checkpoints_to_keep=1))
        trainer.fit()
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100 if dist.get_global_rank() else limits[0], limits[1]))
        try:
            with pytest.raises(CheckpointError, match="Earlier checkpoints are intact"):
                trainer.fit(duration="2ba")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    on_ranks(fill_the_disk)
    assert listing(tmp_path) == ["2.pt", "2.shards", "latest-rank0.pt"]
    assert read_checkpoint(tmp_path / "latest-rank0.pt")["state"]["timestamp"]["batch"] == 2


def test_a_callback_that_keeps_shards_is_refused_before_the_first_step(problem, tmp_path):
    class Hoarder(Callback):
        def init(self, state, logger):
            self.model = state.model

        def state_dict(self):
            return {"scale": self.model.scale}

    def refused():
        with pytest.raises(CheckpointError, match="state/callbacks/Hoarder/scale, which is sharded"):
            problem.fit({}, callbacks=Hoarder(), save_folder=tmp_path)

    on_ranks(refused)


def test_the_first_format_still_loads():
    """Two ranks wrote it, from one Linear(2, 3) whose weights count up."""
    weights = read_checkpoint(FIXTURE / "tiny.pt")["state"]["model"]
    close(dict(weights), {"layer.weight": torch.arange(6.0).view(3, 2), "layer.bias": torch.arange(3.0)}, 0)


def test_metadata_that_names_other_code_is_refused_even_with_matching_checksums(tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    metadata, contents = pickle.dumps(MakesAFile()), torch.load(copy / "tiny.pt")
    (copy / contents["shards"]["folder"] / ".metadata").write_bytes(metadata)
    contents["shards"]["files"][".metadata"] = hashlib.sha256(metadata).hexdigest()
    torch.save(contents, copy / "tiny.pt")
    with pytest.raises(CheckpointError, match="does not describe a tensor"):
        read_checkpoint(copy / "tiny.pt")
    assert not (tmp_path / "ran").exists()
