"""What a launch tells the page, read as the page reads it."""

import pytest

from ablate.errors import RunFailed
from ablate.execution import progress as heartbeat
from ablate.report.page.progress import progress_of
from ablate.store.folder import RunFolder
from ablate.store.watching import RunWatcher
from tests.execution.made_up import MadeUp, by_size, confirm_on, halting_in, pretend_run
from tests.studies import study, wait_for


def progress(folder):
    return progress_of(RunWatcher(RunFolder(folder)).look())


def test_tuning_and_confirmation_are_counted_and_shown_in_training(images, tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "CHECK_SECONDS", 0.01)
    seen = []

    def watched(record, resources):
        def shown():
            now = progress(tmp_path)
            return [trial.name for trial in now.training] == [record.name] and now

        for event in by_size(record, resources):
            yield event
            if len(event.curve) == 1:
                seen.append(wait_for(shown))

    ablation = {"arms": {"narrow": {}, "wide": {"model.embed_dim": 16}}, "seeds": 1, "tune": [0.01, 0.02]}
    pretend_run(study(images, ablation=ablation), tmp_path, watched, at_once=1)
    assert progress(tmp_path) is None
    confirm_on(MadeUp(watched, at_once=1), tmp_path, 1)
    counts = [f"{done} of {total} trials done" for total in (6, 2) for done in range(total)]
    assert [now.text.rstrip(".").partition(",")[0] for now in seen] == counts
    assert all(now.text.endswith(" left.") for now in seen[1:6])
    assert [now.training[0].purpose.partition(",")[0] for now in seen] == [
        *["tuning"] * 4,
        *["narrow", "wide"],
        *["confirmation"] * 2,
    ]
    assert {(now.training[0].epoch, len(now.training[0].curve)) for now in seen} == {("epoch 2 of 2", 1)}


def test_a_launch_that_ends_early_says_why_until_the_next_one_finishes(images, tmp_path):
    content = study(images, space={"model.embed_dim": {"choice": [8, 16, 24]}}, search={"sampler": "random"})
    pretend_run(content, tmp_path, at_once=1, overrides=["search.time_limit=1e-9"])
    assert (progress(tmp_path).state, progress(tmp_path).text[:6]) == ("Stopped at its time limit", "1 of 3")
    with pytest.raises(RunFailed):
        pretend_run(content, tmp_path, halting_in(2), at_once=1)
    assert (progress(tmp_path).state, progress(tmp_path).text[:6]) == ("Stopped by an error", "2 of 3")
    pretend_run(content, tmp_path)
    assert progress(tmp_path) is None
