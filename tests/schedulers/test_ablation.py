"""The scheduler's own work in a large ablation. What it trains is tested under `tests/execution/`."""

from unittest import mock

from ablate.plan.arms import PlannedArm
from tests.execution.made_up import pretend_run
from tests.studies import study


def test_tuning_plans_each_arm_a_few_times_however_many_there_are(images, tmp_path):
    space = {"train.weight_decay": {"choice": [0.01 * n for n in range(1, 13)]}}
    content = study(images, space=space, ablation={"seeds": 2, "tune": [0.001, 0.01]}, train={"epochs": 1})
    with mock.patch.object(PlannedArm, "at_lr", autospec=True, side_effect=PlannedArm.at_lr) as at_lr:
        arms = pretend_run(content, tmp_path).manifest.arms
    assert {arm.tuned_lr for arm in arms} == {0.001}
    assert at_lr.call_count <= 5 * len(arms)
