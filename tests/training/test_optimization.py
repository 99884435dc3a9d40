import math

import pytest
import torch
import transformers

import accel
from accel import LearningRateScheduler, Optimizer
from accel.testing.task import Reference, pad
from tests.support import ROWS, assert_as_one_process, logged, make_config

TORCH_CLASSES = {
    "adam": ("Adam", {}),
    "adamw": ("AdamW", {}),
    "huggingface_adamw": ("AdamW", {"weight_decay": 0}),
    "sgd": ("SGD", {}),
    "adagrad": ("Adagrad", {}),
    "rmsprop": ("RMSprop", {}),
    "adadelta": ("Adadelta", {}),
    "adamax": ("Adamax", {}),
    "averaged_sgd": ("ASGD", {}),
}


@pytest.mark.parametrize("name", TORCH_CLASSES)
def test_optimizer_is_torchs_and_survives_a_resume(tmp_path, name):
    options = {"lr": 0.01} | ({} if "sgd" in name else {"eps": 1e-3})
    for last in (3, None):
        accel.train(
            make_config(tmp_path, optimizer={"type": name, **options}, max_steps=last), tmp_path / "run", recover=True
        )
    reference, (torch_name, defaults) = Reference(), TORCH_CLASSES[name]
    reference.optimizer = getattr(torch.optim, torch_name)(reference.model.parameters(), **options, **defaults)
    assert_as_one_process(tmp_path / "run", reference.train(ROWS, 7, epochs=2))


def test_groups_freeze_and_refuse_overlap():
    groups = [[["bias"], {"requires_grad": False}], [["norm", "absent"], {"lr": 1}]]
    optimizer = Optimizer.from_config({"parameter_groups": groups})
    assert optimizer.frozen_names(["a.bias", "norm.weight"]) == ["a.bias"]
    with pytest.raises(accel.ConfigurationError, match=r"'norm\.bias' matches groups 0 and 1"):
        optimizer.frozen_names(["norm.bias"])


def test_clipping_by_value_follows_clipping_by_norm(tmp_path):
    accel.train(
        make_config(tmp_path, "fairscale_fsdp", 2, grad_norm=0.5, grad_clipping=0.01, max_steps=1), tmp_path / "run"
    )
    reference = Reference()
    (loss := reference.model(**pad(ROWS[:7]))["loss"]).backward()
    torch.nn.utils.clip_grad_norm_(reference.model.parameters(), 0.5)
    torch.nn.utils.clip_grad_value_(reference.model.parameters(), 0.01)
    reference.optimizer.step()
    reference.losses = [loss.item()]
    assert_as_one_process(tmp_path / "run", reference)


def sgd():
    return torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=2.0)


def rates(config, count=12, scores=None):
    """One step an epoch, with the state passed through a new scheduler after each, as in a resume."""
    optimizer, state, found = sgd(), None, []
    for step in range(1, count + 1):
        (scheduler := LearningRateScheduler.from_config(config)).attach(fresh := sgd(), count, higher_is_better=False)
        if state is not None:
            fresh.load_state_dict(optimizer.state_dict())
            scheduler.load_state_dict(state)
        scheduler.step_batch(step)
        found.append(fresh.param_groups[0]["lr"])
        scheduler.step(scores and scores[step - 1])
        optimizer, state = fresh, scheduler.state_dict()
    return found


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize(
    ("config", "theirs"),
    [
        ("constant", transformers.get_constant_schedule),
        (
            {"type": "constant_with_warmup", "num_warmup_steps": 3},
            lambda o: transformers.get_constant_schedule_with_warmup(o, 3),
        ),
        (
            {"type": "linear_with_warmup", "warmup_steps": 3},
            lambda o: transformers.get_linear_schedule_with_warmup(o, 3, 12),
        ),
        (
            {"type": "cosine_with_warmup", "num_warmup_steps": 3},
            lambda o: transformers.get_cosine_schedule_with_warmup(o, 3, 12),
        ),
        (
            {
                "type": "cosine_hard_restarts_with_warmup",
                "num_warmup_steps": 3,
                "num_training_steps": 10,
                "num_cycles": 2,
            },
            lambda o: transformers.get_cosine_with_hard_restarts_schedule_with_warmup(o, 3, 10, 2),
        ),
        (
            {"type": "polynomial_decay", "warmup_steps": 3, "power": 2, "end_learning_rate": 0.1},
            lambda o: transformers.get_polynomial_decay_schedule_with_warmup(o, 3, 12, 0.1, 2),
        ),
    ],
)
def test_schedule_by_step_equals_transformers(config, theirs):
    schedule = theirs(sgd())
    assert rates(config) == pytest.approx([schedule.step() or schedule.get_last_lr()[0] for _ in range(12)])


@pytest.mark.parametrize(
    ("config", "wanted"),
    [
        ({"type": "step", "step_size": 2, "gamma": 0.5}, [2, 2, 1, 1, 0.5]),
        ({"type": "multi_step", "milestones": [1, 4], "gamma": 0.5}, [2, 1, 1, 1, 0.5]),
        ({"type": "exponential", "gamma": 0.5}, [2, 1, 0.5, 0.25, 0.125]),
        ({"type": "cosine", "t_initial": 2, "t_mul": 2, "eta_mul": 0.5}, [2, 1, 1, (1 + math.sqrt(0.5)) / 2, 0.5]),
        ({"type": "noam", "model_size": 4, "warmup_steps": 4}, [1 / 16, 2 / 16, 3 / 16, 1 / 4, 0.5 / math.sqrt(5)]),
        ({"type": "slanted_triangular", "cut_frac": 0.4, "ratio": 4}, [1.25, 2, 1.5, 1, 0.5]),
        ({"type": "reduce_on_plateau", "patience": 1, "factor": 0.5}, [2, 2, 2, 2, 1]),
    ],
)
def test_other_schedules(config, wanted):
    assert rates(config, 5, scores=[-3, -2, -2, -2, -2]) == pytest.approx(wanted)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("warmup", [{"warmup_steps": 3}, {"num_warmup_steps": 3}, {"warmup_ratio": 0.2}])
@pytest.mark.parametrize(
    ("config", "theirs", "options"),
    [
        ({"type": "constant_with_warmup"}, "constant_with_warmup", {}),
        ({"type": "linear_with_warmup"}, "linear", {}),
        ({"type": "cosine_with_warmup"}, "cosine", {}),
        ({"type": "cosine_hard_restarts_with_warmup"}, "cosine_with_restarts", {}),
        ({"type": "polynomial_decay"}, "polynomial", {"lr_end": 0}),
        (
            {"type": "warmup_stable_decay", "decay_steps": 4},
            "warmup_stable_decay",
            {"num_decay_steps": 4, "decay_type": "linear"},
        ),
    ],
)
def test_both_keys_warm_up_as_transformers_does(config, theirs, options, warmup):
    schedule = transformers.get_scheduler(theirs, sgd(), 3, 12, options)  # it rounds 12 * 0.2 up
    assert rates(config | warmup) == pytest.approx([schedule.step() or schedule.get_last_lr()[0] for _ in range(12)])


def test_noam_and_the_slanted_triangle_take_both_keys_too():
    noam, triangle = {"type": "noam", "model_size": 4}, {"type": "slanted_triangular"}
    assert rates(noam | {"warmup_ratio": 0.25}) == rates(noam | {"warmup_steps": 3})
    wanted = rates(triangle | {"cut_frac": 0.25})
    assert rates(triangle | {"warmup_ratio": 0.25}) == rates(triangle | {"warmup_steps": 3}) == wanted


@pytest.mark.parametrize(
    ("warmup", "message"),
    [
        ({}, "warmup_steps: is required, or else `warmup_ratio`"),
        ({"num_warmup_steps": 2, "warmup_ratio": 0.1}, "warmup_ratio: .*Set one of them to null"),
        ({"warmup_ratio": 10}, "warmup_ratio: should be less than or equal to 1"),
    ],
)
def test_a_bad_warmup_is_refused_with_the_config(tmp_path, warmup, message):
    config = make_config(tmp_path, learning_rate_scheduler={"type": "cosine_with_warmup", **warmup})
    with pytest.raises(accel.ConfigurationError, match=rf"trainer\.learning_rate_scheduler\.{message}"):
        accel.train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_changed_length_stretches_the_schedule_with_a_warning(tmp_path, caplog):
    schedule = {"type": "linear_with_warmup", "warmup_steps": 0}
    for last in (2, None):
        accel.train(
            make_config(tmp_path, learning_rate_scheduler=schedule, max_steps=last), tmp_path / "run", recover=True
        )
    assert "from 2 to 8 steps, which stretches" in caplog.text
    assert logged(tmp_path / "run", "lr") == pytest.approx([0.1, 0, 0.125, 0.1, 0.075, 0.05, 0.025, 0])
    with pytest.raises(accel.ConfigurationError, match=r"Set trainer\.max_steps"):
        accel.train(
            make_config(tmp_path, loader={"streaming": True}, learning_rate_scheduler=schedule), tmp_path / "other"
        )
