"""A rerun replaces only the run's own files, keeps a result until the next is whole, and knows the run's inputs."""

import csv
import errno
import fcntl
import io
import random
import shutil
import signal
from pathlib import Path

import optax
import orbax.checkpoint as ocp
import pytest

from scaled_training.experiments import Diverged, Interrupted, UserError, load_config, load_params
from scaled_training.experiments.config import surroundings
from scaled_training.experiments.config.surroundings import Surroundings
from scaled_training.experiments.sweeps import running
from scaled_training.experiments.workdir import checkpoints, ledger
from scaled_training.experiments.workdir.files import to_csv

pytestmark = pytest.mark.usefixtures("no_plots")

RUN = Path("run")


@pytest.fixture(scope="module")
def first_result(tmp_path_factory, exporter_class):
    folder = tmp_path_factory.mktemp("exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        exporter_class().run(RUN)
    return folder / RUN


@pytest.fixture
def done(exporter, first_result):
    """`exporter`, with a finished run of two steps in the folder `run`."""
    shutil.copytree(first_result, RUN)
    return exporter


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.mark.parametrize(
    "name",
    [
        *("sample.txt", "kept.txt", "model", "model/chat_template.jinja", "model/old/weights"),
        *("config.json", "summary.json", "metrics.jsonl", "curves.png", "checkpoints", "checkpoints/7/weights"),
    ],
)
def test_a_users_file_in_the_way_is_refused_before_any_work(exporter, tiny, name):
    mine = put(RUN / name)
    with pytest.raises(UserError, match="another workdir"):
        exporter.run(RUN, dataset="not even read")
    assert tiny.contents(RUN) == {mine: b"mine"}


@pytest.mark.parametrize("name", ["sample.txt", "model/config.json", "model/README.md"])
def test_so_is_one_that_the_user_has_edited_or_added_since(done, tiny, name):
    put(RUN / name)
    before = tiny.contents(RUN)
    for asked in ({"num_epochs": 2}, {"shards": 2}):
        with pytest.raises(UserError, match=f"run/{name} .* would overwrite"):
            done.run(RUN, **asked)
    assert tiny.contents(RUN) == before


def test_an_earlier_runs_file_is_not_replaced_once_it_is_an_input(done):
    shutil.rmtree(RUN / "checkpoints")
    (RUN / "summary.json").unlink()
    for field, name in (("dataset", "sample.txt"), ("base", "model/config.json")):
        with pytest.raises(UserError, match=f"which is its {field}"):
            done.run(RUN, **{field: RUN / name})


def test_other_files_of_the_users_survive(done):
    names = ["error.txt", "predictions.csv", "report/notes.txt", "model/.DS_Store", "checkpoints/2/notes.txt"]
    mine = [put(RUN / name) for name in [*names, "checkpoints/.saving-best", "checkpoints/best/weights"]]
    done.run(RUN, num_epochs=2)
    assert (done.predict(RUN), load_params(RUN, step=2)["w"]) == (4, 2)
    assert {path.read_text() for path in mine} == {"mine"}


def test_a_name_that_a_task_does_not_declare_is_refused_when_it_is_written(exporter, monkeypatch):
    monkeypatch.setattr(exporter.task, "output_names", lambda config: ())
    mine = put(RUN / "sample.txt")
    with pytest.raises(UserError, match=r"sample\.txt is not the run's own"):
        exporter.run(RUN)
    assert mine.rename("elsewhere").read_text() == "mine"
    exporter.run(RUN)
    assert exporter.result(RUN) == (2, 1)


def test_a_result_stands_when_a_longer_run_diverges(done, capsys):
    for _ in range(2):
        with pytest.raises(Diverged, match="The result of step 2 stands"):
            done.run(RUN, num_epochs=70, checkpoint_every_steps=40)
    assert capsys.readouterr().out.count("has already diverged") == 1
    assert (done.result(RUN), done.predict(RUN), load_params(RUN)["w"]) == ((2, 1), 2, 2)
    assert done.run(RUN)["status"] == "finished"
    done.run(RUN, shards=2)
    assert done.result(RUN) == (2, 2)
    done.run(RUN, num_epochs=41)
    assert (done.result(RUN), [path.name for path in (RUN / "checkpoints").iterdir()]) == ((82, 1), ["82"])


def no_room(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("fault", "error"), [(no_room, UserError), (lambda *_: signal.raise_signal(signal.SIGTERM), Interrupted)]
)
def test_a_failed_export_leaves_the_old_one_and_no_litter(done, tiny, monkeypatch, fault, error):
    before, finish = tiny.contents(RUN), done.task.finish
    for owner, name, failing in ((done.task, "finish", lambda *args: fault(finish(*args))), (ledger, "sync", fault)):
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(owner, name, failing)
            done.run(RUN, shards=2)
        assert tiny.contents(RUN) == before


def test_a_signal_waits_while_a_result_moves_in(done, monkeypatch):
    move_in = ledger.Ledger._move_in
    monkeypatch.setattr(ledger.Ledger, "_move_in", lambda *args: signal.raise_signal(signal.SIGTERM) or move_in(*args))
    with pytest.raises(Interrupted):
        done.run(RUN, shards=2)
    assert done.result(RUN) == (2, 2)


@pytest.mark.parametrize("asked", [{}, {"shards": 2}, {"num_epochs": 2}])
@pytest.mark.parametrize(("file", "name"), [("data.txt", "data"), ("base.txt", "base model")])
def test_a_changed_input_is_named(done, tiny, asked, file, name):
    before = tiny.contents(RUN)
    put(Path(file), "other")
    with pytest.raises(UserError, match=f"(?s)whose {name} changed.*{file}"):
        done.run(RUN, **asked)
    assert tiny.contents(RUN) == before


def test_an_export_needs_the_base_and_the_checkpoint_but_not_the_data(done):
    Path("data.txt").unlink()
    Path("base.txt").rename("moved.txt")
    assert done.run(RUN)["steps"] == 2
    for asked, message in (({"shards": 2}, "base.txt does not"), ({"num_epochs": 2, "base": "moved.txt"}, "data.txt")):
        with pytest.raises(UserError, match=message):
            done.run(RUN, **asked)
    done.run(RUN, shards=2, base="moved.txt")
    shutil.rmtree(RUN / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint left") as refusal:
        done.run(RUN, shards=3, base="moved.txt")
    assert (done.result(RUN), "init_from" in str(refusal.value)) == ((2, 2), False)


@pytest.mark.parametrize("name", ["model", "model/part-0-of-1", "sample.txt", "kept.txt"])
def test_a_deleted_file_of_the_result_is_written_again_without_training(done, tiny, capsys, name):
    before = tiny.contents(RUN)
    (RUN / name).rename("elsewhere")
    done.run(RUN)
    assert tiny.contents(RUN) == before
    assert "Training" not in capsys.readouterr().out
    done.run(RUN)
    assert "already finished" in capsys.readouterr().out
    shutil.rmtree(RUN / "checkpoints")
    (RUN / name).rename("further")
    with pytest.raises(UserError, match=f"no checkpoint left of step 2.* {name}.* has gone"):
        done.run(RUN)


def test_a_sweep_writes_a_deleted_export_again_while_it_has_the_checkpoint(done, command_line, monkeypatch):
    monkeypatch.setattr(running, "write_comparison", lambda *_: None)
    folder = Path(shutil.move(RUN, put(Path("runs/notes.txt")).with_name("base")))
    source = f"import runpy\nget_config = runpy.run_path({done.module.__file__!r})['get_config']\n"
    source += "def sweep(add): add()"
    for deleted, is_written in ((["model"], True), (["model", "checkpoints"], False)):
        for name in deleted:
            shutil.rmtree(folder / name)
        assert command_line("--config", put(Path("mine.py"), source), "--workdir", "runs")[0] == 0
        assert (folder / "model").exists() == is_written


@pytest.mark.parametrize("has_finished", [False, True])
@pytest.mark.parametrize(("lost", "cause"), [("", "no checkpoint left of step 1"), ("arrays", "is damaged")])
def test_a_best_checkpoint_that_has_gone_is_refused_before_training(
    exporter, tiny, monkeypatch, capsys, has_finished, lost, cause
):
    for name, value in {"keeps_best": True, "uses_best": True, "eval_every_steps": 1}.items():
        monkeypatch.setattr(exporter.task, name, value)
    monkeypatch.setattr(exporter.task, "evaluate", lambda task, params, _, batch: {"loss": -batch["x"] @ params["w"]})
    monkeypatch.setattr(exporter.task, "finish", lambda task, params, *_: {"weight": int(params["w"][0])})
    assert exporter.run(RUN)["weight"] == 1
    shutil.rmtree(RUN / "checkpoints/1" / lost)
    if not has_finished:
        (RUN / "summary.json").unlink()
    before, _ = tiny.contents(RUN), capsys.readouterr()
    with pytest.raises(UserError, match=cause):
        exporter.run(RUN, num_epochs=2)
    assert (tiny.contents(RUN), capsys.readouterr().out) == (before, "")


def test_changed_initial_weights_are_named(done, capsys):
    done.run("child", init_from="run")
    done.run(RUN, num_epochs=2)
    for other in ("run", ""):
        with pytest.raises(UserError, match="whose initial weights changed"):
            done.run("child", init_from=other)
    done.run("child", init_from="run", num_epochs=2)
    assert ("init_from=run have changed" in capsys.readouterr().out, load_params("child")["w"]) == (True, 6)


def config_with(optimizer, setting):
    source = f"""
import argparse, dataclasses, functools, optax
from scaled_training.configs import default
HYPER, BETAS, NAME, CALLS = {{"b1": {setting}}}, [{setting}], "b{setting}", []
ARGS, OPTIONS = argparse.Namespace(b1={setting}, epochs=5), argparse.Namespace(b1={setting})
SCHEDULE = optax.linear_schedule({setting}, 0, 9)
def helper(): return HYPER["b1"]
def named(rate): CALLS.append(rate); return optax.adam(rate, **HYPER)
def literal(rate): return optax.adam(rate, {setting})
def factory(options): return lambda rate: optax.adam(rate, **options)
class Maker:
    def __init__(self): self.options, self.calls = dict(HYPER), 0
    def __call__(self, rate): self.calls += 1; return optax.adam(rate, **self.options)
def get_config():
    config = default.get_config()
    config.optimizer = {optimizer}
    return config
"""
    return load_config(put(Path(f"mine{int(10 * setting)}.py"), source))


@pytest.mark.parametrize(
    "optimizer",
    [
        *(f"lambda rate: optax.adam(rate, {b1})" for b1 in ("HYPER['b1']", "*BETAS", "ARGS.b1", "helper()")),
        "lambda rate: optax.adam(rate, float(NAME[1:]))",
        "lambda rate: optax.adam(rate, **vars(OPTIONS))",
        "lambda rate: optax.adam(SCHEDULE)",
        "lambda rate: optax.adam(lambda step: rate * HYPER['b1'] ** step)",
        *("named", "literal", "factory(HYPER)", "functools.partial(named)", "Maker()", "Maker().__call__"),
    ],
)
def test_what_an_optimizer_reads_is_known_but_not_what_it_counts(optimizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [])
    used = config_with(optimizer, 0.9)
    during_a_run = Surroundings(used)
    used.optimizer(0.1)
    settings = during_a_run.settings()
    same, other = (Surroundings(config_with(optimizer, b1)).settings() for b1 in (0.9, 0.8))
    assert settings == Surroundings(used).settings() == same != other


def test_a_change_to_a_dictionary_that_a_lambda_reads_is_refused(exporter):
    settings = {"b1": 0.9}
    optimizer = lambda rate: settings["b1"]  # noqa: E731
    exporter.run(RUN, optimizer=optimizer)
    settings["b1"] = 0.5
    with pytest.raises(UserError, match=r"optimizer, by settings: \{'b1': 0.9\} there, \{'b1': 0.5\} now"):
        exporter.run(RUN, optimizer=optimizer, num_epochs=2)


def test_a_cache_that_a_run_fills_is_no_setting(exporter, monkeypatch):
    cache = {}
    monkeypatch.setattr(exporter.task, "optimizer", lambda task: task.config.optimizer(1.0))
    optimizer = lambda rate: optax.sgd(cache.setdefault("rate", rate))  # noqa: E731
    for workdir in (RUN, "next"):  # As in a sweep, whose second run finds it full.
        exporter.run(workdir, optimizer=optimizer)
    monkeypatch.setattr(surroundings, "_state", set())  # As in a new process.
    cache.clear()
    assert exporter.run("next", optimizer=optimizer)["steps"] == 2


class Killer:
    """Copies the workdir at a chosen one of the run's changes to it. The copy is what `kill -9` would have left."""

    def __init__(self, monkeypatch, task):
        self.countdown = -1
        places = [(ledger, "move_file"), (ledger, "write_json"), (task, "finish"), (checkpoints.Checkpoints, "_seal")]
        for owner, name in places:
            monkeypatch.setattr(owner, name, self.before(getattr(owner, name)))

    def before(self, change):
        def counted(*args):
            self.countdown -= 1
            if self.countdown == 0:
                shutil.copytree(RUN, "killed")
            return change(*args)

        return counted

    def has_struck(self):
        self.countdown = -1
        if not Path("killed").exists():
            return False
        shutil.rmtree(RUN)
        Path("killed").rename(RUN)
        return True


IN_THE_WAY = ["sample.txt", "model/README.md", "model/config.json", "kept.txt"]
ASIDE = ["notes.txt", "error.txt", "report/mine.png", "checkpoints/best/weights"]


@pytest.mark.parametrize("seed", [1])
def test_random_sequences_keep_the_rules(exporter, monkeypatch, seed):
    rng, killer = random.Random(seed), Killer(monkeypatch, exporter.task)
    mine, result, epochs, seen = [], None, 1, set()
    for _ in range(30):
        action = rng.choice(["run", "extend", "export", "export"])
        epochs += action == "extend"
        shards = rng.randint(1, 3) if action == "export" or not result else result[1]
        asked = (2 * epochs, shards)
        trouble = rng.choice(["kill", "kill", "kill", "file aside", "file in the way", "input" if result else "kill"])
        troubled = {
            "file in the way": RUN / rng.choice(IN_THE_WAY),
            "input": Path(rng.choice(["data.txt", "base.txt"])),
        }
        path = troubled.get(trouble, RUN / rng.choice(ASIDE))
        original = path.read_text() if path.exists() else None
        if trouble == "kill":
            killer.countdown = rng.randint(1, 16)
        else:
            mine.append(put(path))

        try:
            exporter.run(RUN, num_epochs=epochs, shards=shards)
            refusal = ""
        except UserError as error:
            refusal = str(error)
        is_killed = killer.has_struck()

        assert {path.read_text() for path in mine} <= {"mine"}  # Rule 1
        must_refuse = trouble == "input" or (trouble == "file in the way" and asked != result)
        assert str(path) in refusal if must_refuse else not refusal  # Rules 1 and 3
        if trouble in troubled:
            mine.pop().unlink() if original is None else put(mine.pop(), original)
        predicted = exporter.predict(RUN)
        allowed = [result] if refusal else [result, asked] if is_killed else [asked]
        result = exporter.result(RUN)
        assert result in allowed  # Rule 2
        assert predicted == (result and result[0])
        seen.add("refused" if refusal else ("new" if result == asked else "old") if is_killed else "ended")
    assert seen == {"refused", "new", "old", "ended"}


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks(done, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, "No locks")

    monkeypatch.setattr(fcntl, "flock", refuse)
    done.run(RUN, shards=2)
    finish = done.task.finish
    monkeypatch.setattr(done.task, "finish", lambda *args: put(RUN / ".lock", "another") and finish(*args))
    with pytest.raises(UserError, match="Another process has taken over"):
        done.run(RUN, shards=3)
    assert done.result(RUN) == (2, 2)


def test_a_save_may_take_days(exporter, monkeypatch):
    deadlines, initialize = [], ocp.AsyncCheckpointer.__init__

    def watched(checkpointer, *args, **options):
        initialize(checkpointer, *args, **options)
        deadlines.append(checkpointer._async_manager._timeout_secs)

    monkeypatch.setattr(ocp.AsyncCheckpointer, "__init__", watched)
    with checkpoints.Checkpoints(RUN, keep=1).saving():
        assert min(deadlines) > 2 * 24 * 3600


def test_brackets_in_a_folders_name_are_no_pattern(done, tiny):
    before = tiny.contents(RUN.rename("r1"))
    for epochs in (1, 2):
        done.run("r[1]", num_epochs=epochs)
    assert (done.predict("r[1]"), tiny.contents(Path("r1"))) == (4, before)


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_a_table_holds_numbers_and_text_but_no_formula(delimiter):
    numbers, texts = ["-1", "+1", "-0.5", "-1e-3"], ["=1", "-1+1", "x;=1+1;.png", 'x;"=1";', "x\t@y", "x\n+y", " =1"]
    assert next(csv.reader(io.StringIO(to_csv([numbers])))) == numbers
    table = to_csv([texts, ["a", ["x;=1"]], *([text] for text in texts)])
    cells = [cell for row in csv.reader(io.StringIO(table), delimiter=delimiter) for cell in row]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert [cell.replace("'", "") for cell in next(csv.reader(io.StringIO(table)))] == texts
