import pytest

from visum.cli.progress import StageBar, stage_progress


@pytest.fixture
def shown(capsys, monkeypatch):
    """What a terminal gets for (seconds, stage, share) reports."""
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "120"}.items():
        monkeypatch.setenv(name, value)

    def report(*reports):
        bar = StageBar(iter([0, *(seconds for seconds, _, _ in reports)]).__next__)
        for _, stage, share in reports:
            bar(stage, share)
        bar.close()
        return capsys.readouterr().err

    return report


def test_short_work_shows_nothing(shown):
    assert shown((0.1, "encode", 0.5), (0.2, "prefill", 0.9)) == ""


def test_each_stage_has_its_own_estimate(shown):
    text = shown((4, "encode", 1), (6, "prefill", 0.25))
    assert ("Reading the prompt" in text, "about 6 s left" in text, "--image-max-tokens" in text) == (True, True, False)


def test_a_long_wait_for_pictures_points_to_the_budget_once(shown):
    text = shown((2, "encode", 0.01), (4, "encode", 0.02))
    assert (text.count("--image-max-tokens"), "about 3 min left" in text) == (1, True)
    assert "--image-max-tokens" not in shown((2, "prefill", 0.01))


def test_a_pipe_gets_no_bar(capsys):
    with stage_progress() as progress:
        assert progress is None
