"""The `layerclock` command."""

import subprocess
import sys

import pytest
from noisy_runs import COSTS, run
from rich.console import Console

import layerclock
from layerclock._cli import live
from layerclock._cli.main import main


@pytest.fixture(autouse=True)
def in_a_folder_with_profiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run().save("before.json")
    run(seed=1).save("again.json")
    run(COSTS | {"backward b": 30}).save("slow.json")


def test_saved_profiles_need_no_framework(tmp_path):
    code = """if True:
        import sys
        sys.modules.update(tensorflow=None, keras=None)
        from layerclock._cli.main import main
        assert main(["show", "before.json"]) == 0
        assert main(["export", "before.json", "a.html", "a.csv"]) == 0
        assert main(["compare", "before.json", "slow.json"]) == 0
    """
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    assert (tmp_path / "a.html").exists() and (tmp_path / "a.csv").exists()


def test_show(capsys):
    assert main(["show", "before.json"]) == 0
    assert capsys.readouterr().out == f"{run()}\n"
    main(["show", "before.json", "--top", "1"])
    assert capsys.readouterr().out == f"{run().table(top=1)}\n"


@pytest.mark.parametrize(
    ("after", "limit", "status"),
    [("again", "10%", 0), ("slow", "10%", 1), ("slow", "500%", 0), ("short", "10%", 2)],
)
def test_compare_as_a_gate(after, limit, status):
    run(steps=2).save("short.json")
    assert main(["compare", "before.json", f"{after}.json", "--fail-above", limit]) == status


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("show none.json", "does not exist"),
        ("export before.json a.html a.txt", "names no format"),
        ("run none.py", "no script"),
        ("run -o none/p.json before.json", "no folder"),
        ("model none.keras", "no file"),
        ("model before.json", "not a .keras file"),
    ],
)
def test_an_error_is_one_line_and_status_2(capsys, tmp_path, line, words):
    assert main(line.split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert words in message
    assert not (tmp_path / "a.html").exists()


@pytest.mark.parametrize("limit", ["10", "-5%", "nan%"])
def test_a_limit_must_be_a_percentage(capsys, limit):
    with pytest.raises(SystemExit):
        main(["compare", "before.json", "slow.json", f"--fail-above={limit}"])
    assert "not a percentage such as 10%" in capsys.readouterr().err


def test_an_unforeseen_error_is_not_taken_for_a_failed_gate(monkeypatch, capsys):
    monkeypatch.setattr(layerclock, "compare", lambda *_: 1 / 0)
    assert main(["compare", "before.json", "slow.json", "--fail-above", "10%"]) == 2
    assert capsys.readouterr().err == "layerclock: stopped by ZeroDivisionError: division by zero\n"


def test_the_gate_takes_several_runs_and_says_when_it_cannot_decide(capsys):
    run(load=1.6).save("busy.json")
    line = "compare --fail-above 10% --before before.json again.json --after"
    assert main([*line.split(), "slow.json", "slow.json"]) == 1
    assert main([*line.split(), "busy.json"]) == 2
    assert "cannot tell a regression from a change in the machine" in capsys.readouterr().err
    assert main(["compare", "before.json"]) == 2


def test_watch_shows_each_new_version(capsys, monkeypatch, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    events = [
        lambda: run().save("live.json"),
        lambda: None,
        lambda: (tmp_path / "live.json").write_text("{"),
        lambda: run(steps=9).save("live.json"),
        interrupt,
    ]
    monkeypatch.setattr(live.time, "sleep", lambda _: events.pop(0)())
    assert main(["watch", "live.json"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("Waiting for 'live.json'")
    assert (shown.count(str(run())), shown.count("cut short")) == (1, 1)
    assert shown.endswith(f"{run(steps=9)}\n\n")


def test_watch_fits_a_low_window():
    profile = run({f"forward l{i}": i + 1 for i in range(50)})
    console = Console(width=80, height=24)
    table = live._fitted(profile, console)
    assert len(console.render_lines(table)) < 24
    assert "l49" in str(table)
